//! The data and the file that `cuslab report` writes. `tests/report` looks at the page itself.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn each_figure_is_what_replay_gives() {
    let (data, _) = report(&Folder::new(), SNAPSHOT, &["--patience", "600"]);
    assert_eq!(data["name"], "pytorch-snapshot.pickle");
    assert_eq!(data["profile"]["peak"]["bytes"], 586_788_884);
    for run in data["runs"].as_array().unwrap() {
        let json =
            replay(SNAPSHOT, &["--json", "--strategy", run["name"].as_str().unwrap()]).json();
        for field in ["peak_held_bytes", "driver_allocations"] {
            assert_eq!(run["figures"][field], json[field], "{}", run["name"]);
        }
    }
    for key in ["reserve", "slack", "limit"] {
        let choice = &data["advice"][key]["Ok"];
        let pairs = choice["variable"].as_str().unwrap().split(',');
        let flags = Vec::from_iter(pairs.map(|pair| format!("--{pair}")));
        assert!(flags[1].starts_with(&format!("--{key}=")), "{flags:?}");
        let passes = choice["passes"].to_string();
        let json = replay(SNAPSHOT, &["--json", &flags[0], &flags[1], "--passes", &passes]).json();
        for field in ["peak_held_bytes", "page_moves"] {
            assert_eq!(choice["figures"][field], json[field], "{flags:?}");
        }
    }
    assert_eq!(data["advice"]["reserve"]["Ok"]["figures"]["driver_allocations"], 0);
}

#[test]
fn a_small_log_is_described_exactly() {
    let folder = Folder::new();
    let rest = "1,0,allocate,0x9,300,0xb\n1,0,free,0x1,1024,0\n1,0,allocate,0x1,7,0\n";
    let (data, _) =
        report(&folder, &folder.file("log.csv", log(&[1024, 1024]) + rest), &["--patience", "600"]);
    let profile = &data["profile"];
    assert_eq!(profile["live"], json!([1024, 2048, 2348, 1331]));
    assert_eq!(profile["kept"], json!([0, 1024, 1324, 1331]));
    let groups = json!([
        {"size": 1024, "stream": "0x0", "blocks": 2, "since": 0, "kept": 1},
        {"size": 300, "stream": "0xb", "blocks": 1, "since": 2, "kept": 1},
    ]);
    assert_eq!(profile["peak"], json!({"time": 2, "bytes": 2348, "blocks": 3, "groups": groups}));
    let class =
        |power, requests, bytes| json!({"power": power, "requests": requests, "bytes": bytes});
    assert_eq!(profile["sizes"], json!([class(8, 1, 7), class(9, 1, 300), class(10, 2, 2048)]));
    let blocks = json!([
        [1024, 0, 3, 0, 0, null],
        [1024, 1, 4, 0, 1, null],
        [300, 2, 4, 1, 1, null],
        [7, 3, 4, 0, 1, null]
    ]);
    assert_eq!(data["drawn"]["blocks"], blocks);
}

#[test]
fn blocks_that_are_live_together_do_not_overlap_on_the_map() {
    let (data, _) = report(&Folder::new(), SNAPSHOT, &["--patience", "0"]);
    let numbers = |block: &Value| [0, 1, 2, 3].map(|index| block[index].as_u64().unwrap());
    let blocks = Vec::from_iter(data["drawn"]["blocks"].as_array().unwrap().iter().map(numbers));
    for run in data["runs"].as_array().unwrap() {
        let offsets: Vec<u64> = serde_json::from_value(run["map"]["offsets"].clone()).unwrap();
        let placed = Vec::from_iter(blocks.iter().zip(offsets));
        assert_eq!(placed.len(), 1011);
        for (index, &(&[size, _, end, _], at)) in placed.iter().enumerate() {
            assert!(at + size <= run["map"]["height"].as_u64().unwrap());
            let mut later = placed[index + 1..].iter().take_while(|(block, _)| block[1] < end);
            assert!(later.all(|&(block, other)| other >= at + size || other + block[0] <= at));
        }
    }
}

#[test]
fn a_trace_too_large_for_the_device_is_reported_as_far_as_it_goes() {
    let folder = Folder::new();
    for last in [50_000_000_000, u64::MAX - 40_000_000_000] {
        let trace = folder.file("large.csv", log(&[40_000_000_000, last]));
        let (data, messages) = report(&folder, &trace, &["--patience", "600"]);
        assert!(messages.contains("warning: caching: out of memory"), "{messages}");
        assert_eq!(data["profile"]["peak"]["bytes"], 40_000_000_000 + last);
        assert_eq!((&data["runs"][2]["served"], &data["advice"]), (&1.into(), &Value::Null));
    }
}

#[test]
fn a_setting_that_was_not_replayed_is_not_recommended() {
    let (data, messages) = report(&Folder::new(), SNAPSHOT, &["--patience", "0"]);
    for key in ["reserve", "slack", "limit"] {
        assert!(data["advice"][key]["Err"].as_str().unwrap().contains("--patience"));
        assert!(messages.contains(&format!("no {key} is recommended")), "{messages}");
    }
}

#[test]
fn an_output_that_cannot_be_written_changes_nothing() {
    let folder = Folder::new();
    let trace = folder.file("log.csv", log(&[1]));
    let locked = folder.file("locked.html", "keep");
    let mut permissions = fs::metadata(&locked).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&locked, permissions).unwrap();
    let cases = [
        (folder.path("missing/page.html"), "os error"),
        (folder.path("log.csv/page.html"), "os error"),
        (folder.path("."), "directory"),
        (locked.clone(), "read-only"),
        (trace.clone(), "the trace itself"),
        (folder.path("./log.csv"), "the trace itself"),
    ];
    for (output, cause) in cases {
        cuslab(&["report", &trace, "-o", &output]).failed(1, &["cannot write", &output, cause]);
    }
    cuslab(&["report", &trace]).failed(2, &["--output"]);
    assert_eq!(folder.names(), ["locked.html", "log.csv"]);
    assert_eq!(fs::read_to_string(trace).unwrap(), log(&[1]));
    assert_eq!(fs::read_to_string(locked).unwrap(), "keep");
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_halfway_keeps_the_old_page() {
    let folder = Folder::new();
    let (trace, page) = (folder.file("log.csv", log(&[1])), folder.file("page.html", "keep"));
    let script = r#"trap '' XFSZ; ulimit -f 4; exec "$0" report "$1" -o "$2""#;
    Ran::new(std::process::Command::new("sh").args(["-c", script, BINARY, &trace, &page]))
        .failed(1, &["cannot write"]);
    assert_eq!(fs::read_to_string(page).unwrap(), "keep");
    assert_eq!(folder.names(), ["log.csv", "page.html"]);
}

#[cfg(unix)]
#[test]
fn links_and_permissions_are_respected() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = Folder::new();
    let (trace, page) = (folder.file("log.csv", log(&[1])), folder.file("page.html", "old"));
    let [to_trace, to_page, twin] = ["to-trace", "to-page", "twin"].map(|name| folder.path(name));
    symlink(&trace, &to_trace).unwrap();
    symlink(&page, &to_page).unwrap();
    fs::hard_link(&trace, &twin).unwrap();
    fs::set_permissions(&page, fs::Permissions::from_mode(0o600)).unwrap();

    cuslab(&["report", &trace, "-o", &to_trace]).failed(1, &["the trace itself"]);
    cuslab(&["report", &trace, "-o", &twin]).succeeded();
    cuslab(&["report", &trace, "-o", &to_page]).succeeded();
    assert_eq!(fs::read_to_string(trace).unwrap(), log(&[1]));
    assert!(fs::read_to_string(&page).unwrap().starts_with("<!doctype html>"));
    assert_eq!(fs::metadata(page).unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(unix)]
#[test]
fn the_page_can_go_to_a_pipe_that_is_open_or_closed() {
    let arguments = ["report", SNAPSHOT, "-o", "/dev/stdout"];
    assert!(cuslab(&arguments).succeeded().out.trim_end().ends_with("</html>"));
    assert_eq!(Ran::new(command(&arguments).stdout(closed_pipe())).succeeded().err, "");
}

#[test]
fn a_recording_of_a_caching_allocators_segments_is_called_one() {
    const MIB: u64 = 1 << 20;
    let warnings = |label: &str, sizes: &[u64], frees: bool| {
        let rows = (1..).zip(sizes).map(|(at, size)| {
            let free = format!("1,0,free,{at:#x},{size},0,,,,\n");
            format!("1,0,allocate,{at:#x},{size},0,,{label},,\n{}", if frees { &free } else { "" })
        });
        let header = "Thread,Time,Action,Pointer,Size,Stream,Site,Label,Error,Room\n".to_owned();
        let folder = Folder::new();
        let trace = folder.file("log.csv", header + &String::from_iter(rows));
        let ran = cuslab(&["report", &trace, "-o", &folder.path("page.html")]).succeeded();
        let page = fs::read_to_string(folder.path("page.html")).unwrap();
        ["backend:cudaMallocAsync", "cupy.cuda.malloc_async"].map(|advice| {
            assert_eq!(ran.err.contains(advice), page.contains(advice));
            ran.err.contains(advice)
        })
    };
    let segments = [2 * MIB, 20 * MIB, 1024, 154 * MIB];
    let arrays = Vec::from_iter((1..20).map(|it| it * 512_000));
    assert_eq!(warnings("cuMemAlloc", &segments, true), [true, false]);
    assert_eq!(warnings("", &segments, false), [true, false]);
    assert_eq!(warnings("cuMemAlloc", &arrays, false), [false, true]);
    assert_eq!(warnings("cuMemAlloc", &arrays, true), [false, false]);
    assert_eq!(warnings("", &arrays, false), [false, false]);
    assert_eq!(warnings("weights", &segments, false), [false, false]);
}
