//! The files of `tests/inputs`. Each stands for a kind of recording that people have.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const LATE: &str = "earlier peaks are unknown";

#[test]
fn each_file_gives_its_peak_and_its_notes() {
    let cases: [(&str, u64, u64, &[&str]); 13] = [
        ("started-late.pickle", 1030, 3, &[LATE]),
        ("started-late.json", 1030, 3, &[LATE]),
        ("started-late.html", 1030, 3, &[LATE]),
        ("wrapped.pickle", 620, 3, &[LATE, "requested_bytes peaked at 650.00 MiB"]),
        ("only-free-completed.pickle", 64, 3, &[]),
        ("no-history.pickle", 350, 2, &["has no history"]),
        ("two-devices.pickle", 30, 2, &["devices 0, 1; device 0 is read"]),
        ("out-of-memory.pickle", 900, 3, &[]),
        ("call-sites.pickle", 155, 4, &[]),
        ("per-thread-streams.csv", 24, 3, &[]),
        ("other-lines.csv", 12, 2, &["2 lines skipped"]),
        ("spreadsheet-zero.csv", 8, 1, &[]),
        ("no-rows.csv", 0, 0, &["the log has no rows"]),
    ];
    let folder = Folder::new();
    for (name, peak, allocations, notes) in cases {
        let json = replay(&input(name), &["--json"]).json();
        assert_eq!(json["peak_live_bytes"], peak * MIB, "{name}");
        assert_eq!(json["allocations"], allocations, "{name}");
        let warnings = json["warnings"].as_array().unwrap();
        assert_eq!(warnings.len(), notes.len(), "{name}: {warnings:?}");
        for (warning, note) in warnings.iter().zip(notes) {
            assert!(warning.as_str().unwrap().contains(note), "{name}: {warning}");
        }
        let (data, _) = report(&folder, &input(name), &[]);
        assert_eq!(data["profile"]["peak"]["bytes"], peak * MIB, "{name}");
        assert_eq!(data["warnings"], json["warnings"], "{name}");
    }
}

#[test]
fn the_user_picks_the_device() {
    let snapshot = input("two-devices.pickle");
    for (device, peak) in [("0", 30), ("1", 200)] {
        let json = replay(&snapshot, &["--json", "--device", device]).json();
        assert_eq!((&json["peak_live_bytes"], &json["warnings"]), (&json!(peak * MIB), &json!([])));
    }
    let (data, _) = report(&Folder::new(), &snapshot, &["--device", "1"]);
    assert!(data["advice"]["reserve"]["Ok"]["command"].as_str().unwrap().contains(" --device 1 "));
    replay(&snapshot, &["--device", "2"]).failed(1, &["nothing on device 2, only on 0, 1"]);
    replay(&input("other-lines.csv"), &["--device", "1"]).failed(1, &["only one device"]);
}

#[test]
fn the_simulated_device_is_the_users_or_else_the_snapshots() {
    let snapshot = input("out-of-memory.pickle");
    let device = |flags: &[&str]| cuslab(&[&["replay", &snapshot, "--json"], flags].concat());
    assert_eq!(
        device(&["--simulate"]).json()["device"],
        "simulated 1000.00 MiB device (as recorded)"
    );
    let ran = device(&["--device-memory", "24GB"]);
    assert_eq!(ran.err, "", "no GPU is looked for");
    assert_eq!(ran.json()["device"], "simulated 24 GB device");
    device(&["--device-memory", "898MiB"]).failed(1, &["the device is full"]);
    for size in ["24", "0", "5TiB", "lots"] {
        device(&["--device-memory", size]).failed(2, &["--device-memory", size]);
    }

    let large = Folder::new();
    let large = large.file("large.csv", log(&[100_000_000_000]));
    replay(&large, &["--json"]).failed(1, &["out of memory"]);
    replay(&large, &["--json", "--passes", "1", "--device-memory", "141GB"]).succeeded();
}

#[test]
fn a_failure_has_its_request_its_live_bytes_and_a_verdict() {
    let (folder, snapshot) = (Folder::new(), input("out-of-memory.pickle"));
    let (data, _) = report(&folder, &snapshot, &[]);
    let failure = &data["failures"]["listed"][0];
    for (field, mebibytes) in [
        ("size", 700),
        ("live_bytes", 100),
        ("held_bytes", 900),
        ("device_free_bytes", 100),
        ("within_bytes", 1000),
    ] {
        assert_eq!(failure[field], mebibytes * MIB, "{field}");
    }
    assert_eq!(site(&data, &failure["origin"]), "model.py:40 in head");
    assert_eq!((&failure["is_served"], &data["failures"]["count"]), (&json!(true), &json!(1)));

    let (data, _) = report(&folder, &snapshot, &["--device-memory", "600MiB"]);
    assert_eq!(data["failures"]["listed"][0]["is_served"], Value::Null);
}

#[test]
fn each_failure_is_judged_by_the_memory_that_was_there() {
    let folder = Folder::new();
    let mut snapshot: Value =
        serde_json::from_slice(&fs::read(input("started-late.json")).unwrap()).unwrap();
    // PyTorch holds 1,030 MiB, of which 1,000 are live.
    let oom = |size: u64, free: u64| json!({"action": "oom", "size": size * MIB, "device_free": free * MIB});
    let history = snapshot["device_traces"][0].as_array_mut().unwrap();
    history.extend([oom(120, 100), oom(120, 50), oom(70, 50), oom(131, 100)]);
    let (data, _) = report(&folder, &folder.file("a.json", snapshot.to_string()), &[]);
    let listed = data["failures"]["listed"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| &it["is_served"])),
        [true, false, true, false]
    );
}

#[test]
fn of_many_failures_the_first_and_the_last_are_listed() {
    let folder = Folder::new();
    let rows =
        String::from_iter((1..=500).map(|size| format!("1,0,allocate failure,0x0,{size},0\n")));
    let (data, _) = report(&folder, &folder.file("a.csv", format!("{HEADER}{rows}")), &[]);
    let listed = data["failures"]["listed"].as_array().unwrap();
    let sizes = listed.iter().map(|failure| failure["size"].as_u64().unwrap());
    assert!(sizes.eq((1..=50).chain(451..=500)));
    assert_eq!(data["failures"]["count"], 500);
}

#[test]
fn a_failure_is_judged_within_the_room_that_the_pool_had() {
    let (folder, header) = (Folder::new(), HEADER.trim_end());
    let rows = [
        format!("allocate,0x100,{},0,", 40 * MIB),
        format!("allocate failure,0x0,{},0,{}", 30 * MIB, 64 * MIB),
    ];
    let path = folder.file("a.csv", format!("{header},Room\n1,0,{}\n1,0,{}\n", rows[0], rows[1]));
    for (flags, mebibytes, is_served) in
        [(&[][..], 64, false), (&["--device-memory", "128MiB"], 128, true)]
    {
        let failure = &report(&folder, &path, flags).0["failures"]["listed"][0];
        assert_eq!(
            (&failure["within_bytes"], &failure["is_served"]),
            (&(mebibytes * MIB).into(), &is_served.into())
        );
    }
}

#[test]
fn a_recording_in_the_second_format_keeps_its_sites_labels_and_failure() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/recorded-format-2.csv");
    let (data, _) = report(&Folder::new(), path, &[]);
    let failure = &data["failures"]["listed"][0];
    let figures = ["size", "live_bytes", "within_bytes"].map(|key| failure[key].as_u64());
    assert_eq!(figures, [128, 160, 256].map(|mebibytes| Some(mebibytes * MIB)), "{failure}");
    let text = data.to_string();
    for kept in ["src/main.rs:4", r#""weights, \"layer\" 1""#, r#""=KV cache""#] {
        assert!(text.contains(kept), "{kept} is missing");
    }
}

#[test]
fn what_a_program_frees_after_its_last_failure_counts_as_kept() {
    let (folder, header) = (Folder::new(), HEADER.trim_end());
    let rows = "1,0,allocate,0x100,1024,0,cache\n1,0,allocate,0x200,512,0,input\n\
                1,0,free,0x200,512,0,\n1,0,allocate failure,0x0,2048,0,\n1,0,free,0x100,1024,0,\n";
    let goes_on = "1,0,allocate,0x100,256,0,\n1,0,free,0x100,256,0,\n";
    for (more, kept) in [("", 1024), (goes_on, 0)] {
        let path = folder.file("a.csv", format!("{header},Label\n{rows}{more}"));
        let (data, notes) = report(&folder, &path, &[]);
        assert_eq!(data["sites"]["listed"][0]["kept_bytes"], kept);
        assert_eq!(notes.contains("1.00 KiB was live from \"cache\""), kept > 0, "{notes}");
    }
}

#[test]
fn call_sites_are_the_users_lines_by_their_bytes_at_the_peak() {
    let (data, _) = report(&Folder::new(), &input("call-sites.pickle"), &[]);
    let row =
        |it: &Value| (site(&data, &it["stacks"][0][0]), it["bytes_at_peak"].as_u64().unwrap());
    assert_eq!(
        Vec::from_iter(data["sites"]["listed"].as_array().unwrap().iter().map(row)),
        [("model.py:12 in encode", 80 * MIB), ("model.py:31 in decode", 70 * MIB), ("", 5 * MIB)]
    );
}

#[test]
fn a_librarys_frames_are_not_blamed_wherever_it_is_installed() {
    let (data, _) = report(&Folder::new(), &input("library-frames.pickle"), &[]);
    let row = |it: &Value| {
        (site(&data, &it["stacks"][0][0]).to_owned(), it["bytes_at_peak"].as_u64().unwrap() / MIB)
    };
    let rows = Vec::from_iter(data["sites"]["listed"].as_array().unwrap().iter().map(row).take(5));
    let lines = (1..)
        .zip([90, 80, 70, 60])
        .map(|(line, size)| (format!("/home/me/train.py:{line} in main"), size));
    assert_eq!(
        rows,
        Vec::from_iter(lines.chain([("/home/me/proj/lib/python/model.py:5 in main".into(), 50)]))
    );
}

#[test]
fn rmms_debug_log_is_told_from_its_allocation_log() {
    let (folder, words) = (Folder::new(), ["RMM's debug log", "logging=True"]);
    let newer = folder
        .file("rmm_log.txt", "[  4711][09:01:02:000003][error ] [A][Stream 0x0][FAILURE]\r\n");
    for log in [input("rmm-debug-log.txt"), newer] {
        replay(&log, &[]).failed(1, &words);
    }
    let mixed = fs::read_to_string(input("rmm-debug-log.txt")).unwrap() + &log(&[1]);
    replay(&folder.file("mixed.csv", mixed), &[]).succeeded();
}

#[test]
fn each_thread_has_a_per_thread_stream_of_its_own() {
    let (data, _) = report(&Folder::new(), &input("per-thread-streams.csv"), &[]);
    let names = data["profile"]["streams"].as_array().unwrap().iter().map(|it| &it["name"]);
    assert_eq!(Vec::from_iter(names), ["0x2 of thread 1", "0x2 of thread 2", "0x2 of thread 3"]);
}

#[test]
fn a_damaged_row_between_other_lines_is_still_an_error() {
    let folder = Folder::new();
    let log = fs::read_to_string(input("other-lines.csv")).unwrap();
    let damaged = folder.file("a.csv", log.replace("4194304", "41warning"));
    replay(&damaged, &[]).failed(1, &["line 4", "Size"]);
}
