//! What `cuslab replay` prints, and how it fails.

use crate::support::*;

#[test]
fn every_recorded_trace_gives_its_known_figures() {
    let known: [(&str, u64, u64); 7] = [
        ("gpt2-train.csv.gz", 34_671, 12_949_676_040),
        ("llama-generate.csv.gz", 77_309, 3_184_696_668),
        ("resnet-train.csv.gz", 15_633, 7_469_083_039),
        ("gnn-train.csv.gz", 13_898, 5_737_727_320),
        ("serve-4-streams.csv.gz", 30_621, 2_145_829_512),
        ("cupy-analytics.csv.gz", 9_019, 2_976_395_295),
        ("pytorch-snapshot.pickle", 1_011, 586_788_884),
    ];
    for (name, allocations, live) in known {
        let path = format!("{}/traces/{name}", env!("CARGO_MANIFEST_DIR"));
        let json = replay(&path, &["--json", "--passes", "1"]).json();
        assert_eq!(json["allocations"], allocations, "{name}");
        assert_eq!(json["peak_live_bytes"], live, "{name}");
        assert!(json["peak_held_bytes"].as_u64().unwrap() >= live, "{name}");
    }
}

/// The file is from a run that was killed, and must stay as it is.
#[test]
fn a_recording_by_the_first_release_still_replays() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/recorded-by-0.1.csv");
    let json = replay(path, &["--json"]).json();
    assert_eq!(
        (&json["allocations"], &json["peak_live_bytes"]),
        (&289.into(), &538_098_724.into())
    );
    assert_eq!(json["warnings"], serde_json::json!([]));
}

/// The file has the columns `Site`, `Label`, `Error` and `Room`, and must stay as it is.
#[test]
fn a_recording_in_the_second_format_still_replays() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/recorded-format-2.csv");
    let json = replay(path, &["--json"]).json();
    assert_eq!((&json["allocations"], &json["peak_live_bytes"]), (&6.into(), &(200 << 20).into()));
}

#[test]
fn an_overflow_carries_a_trace_past_its_limit() {
    let trace = Folder::new();
    let path = trace.file("log.csv", log(&[30 * MIB, 40 * MIB]));
    let json = replay(&path, &["--json", "--limit", "64MiB", "--overflow", "1GiB"]).json();
    assert_eq!(
        (&json["peak_held_bytes"], &json["peak_overflow_bytes"]),
        (&(64 * MIB).into(), &(6 * MIB).into())
    );
    assert_eq!(replay(&path, &["--json", "--overflow", "1GiB"]).json()["peak_overflow_bytes"], 0);
    let table = replay(&path, &["--limit", "64MiB", "--overflow", "1GiB"]).succeeded().out;
    assert!(table.contains("peak overflow") && table.contains(" 6.00 MiB\n"), "{table}");
    replay(&path, &["--limit", "64MiB", "--overflow", "4MiB"]).failed(1, &["of 4.00 MiB"]);
    replay(&path, &["--slabs", "--overflow", "4MiB"]).failed(1, &["needs mapped pages"]);
}

#[test]
fn json_is_one_object_for_the_default_strategy() {
    let ran = replay(SNAPSHOT, &["--json"]);
    assert_eq!((ran.out.lines().count(), &ran.err[..]), (1, ""));
    let json = ran.json();
    assert_eq!(json["strategy"], "caching");
    assert_eq!(json["simulated"], true);
    assert_eq!(json["device"], "simulated 80 GB device");
    assert_eq!(json["passes"], 6);
    assert_eq!(json["warnings"], serde_json::json!([]));
    assert_eq!(json["warm_driver_allocations"], 0);
    assert!(json["driver_frees"].is_u64() && json["page_moves"].is_u64(), "{json}");
    for field in ["peak_held_bytes", "driver_allocations", "ns_per_pair", "first_pass_ms"] {
        assert!(json[field].as_f64().unwrap() > 0.0, "{field}");
    }
}

#[test]
fn the_table_has_each_strategy_and_agrees_with_json() {
    let table = replay(SNAPSHOT, &[]).succeeded().out;
    let lines = Vec::from_iter(table.lines());
    assert_eq!(lines[0], "1011 allocations, peak live 559.61 MiB (586788884 bytes)");
    assert_eq!(lines[1], "simulated 80 GB device, 6 passes");
    assert_eq!(lines.len(), 7, "{table}");
    for (line, strategy) in lines[4..].iter().zip(["first-fit", "buddy", "caching"]) {
        let json = replay(SNAPSHOT, &["--json", "--strategy", strategy]).json();
        let ratio = json["peak_held_bytes"].as_f64().unwrap() / 586_788_884.0;
        let cells = Vec::from_iter(line.split_whitespace());
        assert_eq!((cells[0], &json["strategy"]), (strategy, &strategy.into()));
        let [calls, moves] = ["driver_allocations", "page_moves"].map(|key| json[key].to_string());
        assert_eq!(cells[4..], [format!("{ratio:.3}"), calls, moves]);
    }
}

#[test]
fn a_named_strategy_is_the_only_row() {
    let table = replay(SNAPSHOT, &["--strategy", "buddy"]).succeeded().out;
    assert!(table.contains("\nbuddy ") && !table.contains("caching"), "{table}");
}

#[test]
fn with_no_gpu_the_device_is_simulated_and_a_note_says_so() {
    let ran = Ran::new(command(&["replay", SNAPSHOT, "--json"]).env("CUDA_VISIBLE_DEVICES", "-1"));
    assert!(ran.err.contains("no GPU could be opened") && ran.err.contains("simulated"), "{ran:?}");
    assert_eq!(ran.json()["simulated"], true);
}

#[test]
fn settings_reach_the_pool() {
    let held = |flags: &[&str]| {
        replay(SNAPSHOT, &[flags, &["--json"]].concat()).json()["peak_held_bytes"].as_u64().unwrap()
    };
    let usual = held(&[]);
    for size in ["2GiB", "2048 mib", "2147483648"] {
        assert_eq!(held(&["--reserve", size]), 2048 * MIB, "{size}");
    }
    assert!(held(&["--limit", &(usual - 1).to_string()]) < usual);
    assert!(held(&["--slack", "0.01"]) < usual);
    assert_ne!(held(&["--slabs"]), usual);
}

#[test]
fn a_bad_argument_is_named() {
    for size in ["", "lots", "12 apples", "1,5GiB", "-1", "99999999999TiB"] {
        replay(SNAPSHOT, &[&format!("--limit={size}")]).failed(2, &[size, "--limit", "not a size"]);
    }
    replay(SNAPSHOT, &["--strategy", "best"]).failed(2, &["best", "first-fit, buddy, caching"]);
    replay(SNAPSHOT, &["--passes", "0"]).failed(2, &["--passes"]);
    replay(SNAPSHOT, &["--slack", "-1"]).failed(1, &["slack -1"]);
    replay(SNAPSHOT, &["--reserve", "2GiB", "--limit", "1GiB"]).failed(1, &["above the limit"]);
    cuslab(&[]).failed(2, &["replay", "report"]);
}

#[test]
fn running_out_of_memory_prints_the_error_of_the_pool() {
    let words = ["out of memory", "limit is reached", "requested", "limit 100.00 MiB"];
    let table = replay(SNAPSHOT, &["--limit", "100MiB"]).failed(1, &words).out;
    assert_eq!(table.matches("failed").count(), 3, "{table}");
    assert_eq!(replay(SNAPSHOT, &["--limit", "100MiB", "--json"]).failed(1, &words).out, "");

    let folder = Folder::new();
    for size in [81_000_000_000, u64::MAX] {
        replay(&folder.file("large.csv", log(&[size])), &[]).failed(1, &["out of memory"]);
    }
}

#[test]
fn a_closed_pipe_is_no_panic() {
    for flags in [&[][..], &["--json"]] {
        let mut command = command(&["replay", SNAPSHOT, "--simulate"]);
        assert_eq!(Ran::new(command.args(flags).stdout(closed_pipe())).succeeded().err, "");
    }
    let mut failing = command(&["replay", SNAPSHOT, "--simulate", "--json", "--limit", "0"]);
    Ran::new(failing.stderr(closed_pipe())).failed(1, &[]);
}
