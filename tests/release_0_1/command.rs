//! The flags of `cuslab replay` and `cuslab report`, and the keys of `--json`.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// It has three allocations, of which at most 12 MiB are live at once.
const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,05:23:45.000001,allocate,0x1000,4194304,0x0
1,05:23:45.000002,allocate,0x2000,8388608,0x10
1,05:23:45.000003,free,0x1000,4194304,0x0
1,05:23:45.000004,allocate failure,(nil),1000000000000,0x0
1,05:23:45.000005,allocate,0x1000,1000,0x0
1,05:23:45.000006,free,0x2000,8388608,0x10
1,05:23:45.000007,free,0x1000,1000,0x0
";

/// Runs the command, checks its exit code, and returns its standard output and standard error.
#[track_caller]
fn cuslab(arguments: &[&str], code: i32) -> [String; 2] {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuslab"));
    let output = command.args(arguments).env_remove("CUSLAB").output().unwrap();
    let texts = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(output.status.code(), Some(code), "{arguments:?} gave {texts:?}");
    texts
}

fn with_a_log(name: &str) -> (Folder, String) {
    let folder = Folder::new(name);
    let log = folder.path("log.csv");
    std::fs::write(&log, LOG).unwrap();
    (folder, log)
}

#[track_caller]
fn json(log: &str, flags: &[&str]) -> Value {
    let [out, _] = cuslab(&[&["replay", log, "--simulate", "--json"], flags].concat(), 0);
    serde_json::from_str(&out).unwrap()
}

#[test]
fn the_help_names_the_commands_and_their_flags() {
    for flag in ["--help", "-h"] {
        assert_mentions(&cuslab(&[flag], 0)[0], &["replay", "report"]);
        let [replay, _] = cuslab(&["replay", flag], 0);
        assert_mentions(&replay, &["--strategy", "--limit", "--slack", "--reserve", "--slabs"]);
        assert_mentions(&replay, &["--passes", "--simulate", "--json"]);
        assert_mentions(&cuslab(&["report", flag], 0)[0], &["--output", "--patience"]);
    }
    for flag in ["--version", "-V"] {
        assert_mentions(&cuslab(&[flag], 0)[0], &["cuslab", env!("CARGO_PKG_VERSION")]);
    }
}

#[test]
fn the_json_object_has_every_key() {
    let (_folder, log) = with_a_log("json");
    let object = json(&log, &[]);
    assert_eq!(object["allocations"], 3);
    assert_eq!(object["peak_live_bytes"], 12 * MIB);
    assert_eq!(object["simulated"], true);
    assert_eq!(object["strategy"], "caching");
    assert_eq!(object["passes"], 6);
    assert!(object["device"].is_string() && object["warnings"].is_array(), "{object}");
    assert!(object["peak_held_bytes"].as_u64() >= Some(12 << 20), "{object}");
    for count in ["driver_allocations", "warm_driver_allocations", "driver_frees", "page_moves"] {
        assert!(object[count].is_u64(), "{count} in {object}");
    }
    for time in ["first_pass_ms", "ns_per_pair"] {
        assert!(object[time].is_number(), "{time} in {object}");
    }
}

#[test]
fn a_replay_takes_every_flag() {
    let (_folder, log) = with_a_log("flags");
    for strategy in ["first-fit", "buddy", "caching"] {
        assert_eq!(json(&log, &["--strategy", strategy])["strategy"], strategy);
    }
    assert_eq!(json(&log, &["--passes", "2"])["passes"], 2);
    for limit in ["32MiB", "33554432"] {
        assert!(json(&log, &["--limit", limit])["peak_held_bytes"].as_u64().unwrap() <= 32 << 20);
    }
    assert!(json(&log, &["--reserve", "1GiB"])["peak_held_bytes"].as_u64().unwrap() >= 1 << 30);
    assert_eq!(json(&log, &["--slack", "0.05"])["allocations"], 3);
    assert_eq!(json(&log, &["--slabs"])["page_moves"], 0);
}

#[test]
fn a_replay_with_no_strategy_prints_all_three() {
    let (_folder, log) = with_a_log("table");
    let [table, _] = cuslab(&["replay", &log, "--simulate"], 0);
    assert_mentions(table, &["first-fit", "buddy", "caching", "simulated"]);
}

#[test]
fn a_replay_that_runs_out_of_memory_or_has_no_trace_exits_with_1() {
    let (folder, log) = with_a_log("failure");
    let [_, error] = cuslab(&["replay", &log, "--simulate", "--limit", "2MiB"], 1);
    assert_mentions(error, &["out of memory"]);
    let [_, error] = cuslab(&["replay", &folder.path("missing.csv"), "--simulate"], 1);
    assert_mentions(error, &["missing.csv"]);
}

#[test]
fn a_report_takes_every_flag() {
    let (folder, log) = with_a_log("report");
    let (short, long) = (folder.path("short.html"), folder.path("long.html"));
    cuslab(&["report", &log, "-o", &short], 0);
    cuslab(&["report", &log, "--output", &long, "--patience", "5"], 0);
    for page in [short, long] {
        assert!(std::fs::read_to_string(page).unwrap().to_lowercase().contains("<html"));
    }
}
