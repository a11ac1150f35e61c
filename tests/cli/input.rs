//! Files that are missing, damaged or odd.

use std::fs;

use crate::support::*;

#[test]
fn a_file_that_cannot_be_read_is_named_with_the_cause() {
    let folder = Folder::new();
    let snapshot = fs::read(SNAPSHOT).unwrap();
    let cases = [
        (folder.path("missing.csv"), "os error 2"),
        (folder.file("empty.csv", ""), "empty"),
        (folder.file("prose.txt", "Dear reader,\nthis is no log.\n"), "header"),
        (folder.file("size.csv", log(&[1]) + "1,0,allocate,0x9,many,0\n"), "line 3"),
        (folder.file("twice.csv", log(&[1]) + "1,0,allocate,0x1,8,0\n"), "still live"),
        (folder.file("damaged.gz", b"\x1f\x8b is not how gzip goes on"), "gzip"),
        (folder.file("cut.pickle", &snapshot[..snapshot.len() / 2]), "pickle"),
    ];
    let page = folder.file("page.html", "an older report");
    for (path, cause) in cases {
        for ran in [replay(&path, &[]), cuslab(&["report", &path, "-o", &page])] {
            let ran = ran.failed(1, &[]);
            let message = ran.err.strip_prefix(&format!("error: {path}: ")).unwrap();
            assert!(message.contains(cause) && message.lines().count() == 1, "{ran:?}");
            assert_eq!(ran.out, "");
        }
    }
    assert_eq!(fs::read_to_string(page).unwrap(), "an older report");
}

#[test]
fn a_log_cut_at_both_ends_replays_with_warnings() {
    let folder = Folder::new();
    let rows = "1,0,free,0x7,64,0\n1,0,allocate,0x1,4096,0\n1,0,allo";
    let ran = replay(&folder.file("cut.csv", format!("{HEADER}{rows}")), &["--json"]);
    assert_eq!(ran.err.matches("warning: ").count(), 2, "{ran:?}");
    let json = ran.json();
    assert_eq!((&json["allocations"], &json["peak_live_bytes"]), (&2.into(), &4096.into()));
    assert_eq!(json["warnings"].as_array().unwrap().len(), 2);
}

#[test]
fn a_log_with_no_rows_gives_zeros() {
    let folder = Folder::new();
    let trace = folder.file("idle.csv", HEADER);
    let json = replay(&trace, &["--json"]).json();
    assert_eq!((&json["allocations"], &json["peak_held_bytes"]), (&0.into(), &0.into()));
    assert!(json["ns_per_pair"].is_number());
    let table = replay(&trace, &[]).succeeded().out;
    assert!(!table.contains("NaN") && !table.contains("inf"), "{table}");
}

#[cfg(unix)]
#[test]
fn a_trace_can_come_from_a_pipe() {
    use std::io::Write;

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(log(&[100, 200]).as_bytes()).unwrap();
    drop(writer);
    let ran = Ran::new(command(&["replay", "/dev/stdin", "--simulate", "--json"]).stdin(reader));
    assert_eq!(ran.json()["peak_live_bytes"], 300);
}
