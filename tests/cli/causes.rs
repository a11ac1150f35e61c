//! What the report says of a request that failed: its cause, who held the memory, and what would help.

use serde_json::{Value, json};

use crate::support::*;

const GIB: u64 = 1 << 30;

fn last(data: &Value) -> &Value {
    data["failures"]["listed"].as_array().unwrap().last().unwrap()
}

/// The size in a recommended setting, in MiB.
fn recommended(data: &Value, key: &str) -> Option<u64> {
    let variable = data["advice"][key]["Ok"]["variable"].as_str()?;
    Some(variable.rsplit('=').next()?.strip_suffix("MiB")?.parse().unwrap())
}

fn event(action: &str, at: u64, mebibytes: u64) -> Value {
    json!({"action": action, "addr": at * GIB, "size": mebibytes * MIB, "stream": 0})
}

fn oom(mebibytes: u64, free: u64) -> Value {
    json!({"action": "oom", "size": mebibytes * MIB, "device_free": free * MIB})
}

/// A segment that begins with one live block, or has none.
fn segment(at: u64, mebibytes: u64, live: u64, pool: [u64; 2]) -> Value {
    let blocks = Vec::from_iter(
        (live > 0).then(|| json!({"size": live * MIB, "state": "active_allocated"})),
    );
    json!({"address": at * GIB, "total_size": mebibytes * MIB, "segment_pool_id": pool, "blocks": blocks})
}

fn report_on(segments: &[Value], events: &[Value]) -> (Value, String) {
    let (folder, snapshot) =
        (Folder::new(), json!({"segments": segments, "device_traces": [events]}));
    report(&folder, &folder.file("a.json", snapshot.to_string()), &[])
}

#[test]
fn the_line_that_held_the_most_at_a_failure_after_the_peak_comes_first() {
    let (data, notes) = report(&Folder::new(), &input("holder-after-the-peak.pickle"), &[]);
    let holders = last(&data)["holders"].as_array().unwrap().iter();
    let holders =
        Vec::from_iter(holders.map(|it| (site(&data, &it[0]), it[1].as_u64().unwrap() / MIB)));
    assert_eq!(holders, [("eval.py:77 in collect", 600), ("train.py:10 in build", 100)]);
    let rows = data["sites"]["listed"].as_array().unwrap();
    assert!(rows.iter().any(
        |it| site(&data, &it["stacks"][0][0]) == holders[0].0 && it["kept_bytes"] == 600 * MIB
    ));
    let lines = Vec::from_iter(notes.lines());
    assert!(lines[0].contains("Too much was live: with 700.00 MiB live"), "{notes}");
    assert_eq!(lines[2], "  600.00 MiB was live from \"eval.py:77 in collect\"");
}

#[test]
fn the_free_blocks_of_a_graph_are_in_use() {
    let (data, notes) = report(&Folder::new(), &input("graph-pool-oom.pickle"), &[]);
    let failure = last(&data);
    let figures = ["live_bytes", "graph_bytes", "within_bytes"]
        .map(|key| failure[key].as_u64().unwrap() / MIB);
    assert_eq!((figures, &failure["is_served"]), ([4000, 3000, 8000], &json!(false)));
    assert!(notes.contains("Graphs held the memory") && notes.contains("serve.py:20"), "{notes}");
    assert!(recommended(&data, "reserve").unwrap() >= 7000);
    assert_eq!(recommended(&data, "limit"), None);
}

#[test]
fn a_private_pool_counts_only_from_its_start_and_keeps_its_live_blocks() {
    // An ordinary segment had the same address before.
    let ordinary =
        ["segment_alloc", "alloc", "free_requested", "segment_free"].map(|it| event(it, 1, 90));
    let other =
        ["segment_alloc", "alloc", "free_requested", "segment_free"].map(|it| event(it, 2, 500));
    let captured = [
        event("segment_alloc", 1, 100),
        event("alloc", 1, 80),
        event("free_requested", 1, 80),
        event("alloc", 1, 30),
    ];
    let events = [&ordinary[..], &other, &captured, &[oom(64, 10)]].concat();
    for pool in [[1, 0], [0, 1]] {
        let (data, _) = report_on(&[segment(1, 100, 30, pool)], &events);
        assert_eq!(data["profile"]["live"], json!([90, 500, 70, 100].map(|it| it * MIB)));
        assert_eq!(
            (&last(&data)["live_bytes"], &last(&data)["graph_bytes"]),
            (&json!(30 * MIB), &json!(70 * MIB))
        );
    }
    let (late, _) = report_on(&[segment(1, 100, 30, [1, 0])], &[oom(64, 10)]);
    assert_eq!(
        (&last(&late)["graph_bytes"], &last(&late)["cause"]),
        (&json!(70 * MIB), &json!("Graphs"))
    );
    let (shared, _) = report_on(&[segment(1, 100, 30, [0, 0])], &[oom(64, 10)]);
    assert_eq!(last(&shared)["cause"], "Fragmentation");
}

#[test]
fn a_snapshot_shows_another_process_if_the_program_once_had_more() {
    let earlier =
        ["segment_alloc", "alloc", "free_requested", "segment_free"].map(|it| event(it, 8, 4000));
    let now = [event("segment_alloc", 1, 100), event("alloc", 1, 100)];
    for (request, free, cause) in
        [(2000, 50, "AnotherProcess"), (5000, 50, "TooMuchLive"), (2000, 3000, "Cap")]
    {
        let (data, _) = report_on(
            &[segment(1, 100, 100, [0, 0])],
            &[&earlier[..], &now, &[oom(request, free)]].concat(),
        );
        assert_eq!(last(&data)["cause"], cause);
    }
}

#[test]
fn a_recording_has_its_cause_in_the_pools_error() {
    let (folder, header) = (Folder::new(), HEADER.trim_end());
    for (figures, room, cause) in [
        ("held 1.00 GiB, free on the device 1.00 GiB of 80.00 GiB, no limit)", 2, "AnotherProcess"),
        ("held 1.00 GiB, free on the device 1.00 GiB of 2.50 GiB, no limit)", 2, "TooMuchLive"),
        (
            "held 1.00 GiB, free on the device 70.00 GiB of 80.00 GiB, limit 2.00 GiB)",
            2,
            "TooMuchLive",
        ),
        (
            "held 3.00 GiB, pending in graphs 2.00 GiB, free on the device 70.00 GiB, limit 4.00 GiB)",
            4,
            "Graphs",
        ),
        (
            "held 4.00 GiB, free on the device 70.00 GiB of 80.00 GiB, limit 4.00 GiB)",
            4,
            "Fragmentation",
        ),
    ] {
        let failed = format!(
            "allocate failure,0x0,{},0,\"out of memory (requested 2.00 GiB, {figures}\",{}",
            2 * GIB,
            room * GIB
        );
        let log = format!("{header},Error,Room\n1,0,allocate,0x100,{GIB},0,,\n1,0,{failed}\n");
        let (data, _) = report(&folder, &folder.file("a.csv", log), &[]);
        assert_eq!(
            (&last(&data)["cause"], &last(&data)["is_served"]),
            (&json!(cause), &json!(cause == "Fragmentation")),
            "{figures}"
        );
    }
}

#[test]
fn no_verdict_is_passed_on_a_device_of_unknown_size() {
    let (folder, log) = (Folder::new(), input("failure-on-unknown-device.csv"));
    let (data, notes) = report(&folder, &log, &[]);
    assert!(
        notes.contains("does not give the device's size") && notes.contains("--device-memory"),
        "{notes}"
    );
    for nothing in
        [&last(&data)["is_served"], &last(&data)["within_bytes"], &data["failures"]["overflow"]]
    {
        assert!(nothing.is_null());
    }
    assert_eq!(recommended(&data, "limit"), None);
    for (size, cause) in [("16GiB", "TooMuchLive"), ("24GiB", "Fragmentation")] {
        let (data, _) = report(&folder, &log, &["--device-memory", size]);
        assert_eq!(last(&data)["cause"], cause);
        assert!(recommended(&data, "limit").is_none_or(|limit| limit >= 17 << 10));
    }
}

#[test]
fn a_recommended_limit_and_overflow_serve_the_request_that_failed() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/recorded-format-2.csv");
    let (data, notes) = report(&Folder::new(), path, &[]);
    assert!((288..320).contains(&recommended(&data, "limit").unwrap()));
    assert_eq!(data["failures"]["overflow"]["needed_bytes"], 32 * MIB);
    assert!(notes.contains("the pool's limit was 256.00 MiB"), "{notes}");
    assert!(notes.contains("  cuslab run --limit 268435456 --overflow 1GiB -- PROGRAM"), "{notes}");
}

#[test]
fn an_overflow_that_was_too_small_gets_a_larger_one() {
    let (folder, header) = (Folder::new(), HEADER.trim_end());
    let error = "out of memory (requested 2.00 GiB, overflow 1.00 GiB of 1.00 GiB, limit 2.00 GiB)";
    let failed = format!("allocate failure,0x0,{0},0,\"{error}\",{0}", 2 * GIB);
    let log = format!("{header},Error,Room\n1,0,allocate,0x100,{},0,,\n1,0,{failed}\n", 3 * GIB);
    let (data, notes) = report(&folder, &folder.file("a.csv", log), &[]);
    assert_eq!(data["failures"]["overflow"]["needed_bytes"], 3 * GIB);
    assert!(
        notes.contains("beside an overflow of 1.00 GiB") && notes.contains("--overflow 6GiB"),
        "{notes}"
    );
}

#[test]
fn the_command_for_a_snapshot_keeps_the_allocator_that_can_record_one() {
    let (_, notes) = report(&Folder::new(), &input("graph-pool-oom.pickle"), &[]);
    let command = "  PYTORCH_CUDA_ALLOC_CONF=backend:native cuslab run --overflow 4GiB -- PROGRAM";
    assert!(notes.contains(command) && notes.contains("no longer records"), "{notes}");
}

#[test]
fn a_recording_is_simulated_on_the_device_that_its_error_names() {
    let (folder, header) = (Folder::new(), HEADER.trim_end());
    for size in [24, 140] {
        let error = format!("out of memory (live 0 B, free on the device 1.00 GiB of {size} GiB)");
        let failed = format!("allocate failure,0x0,{},0,\"{error}\",{}", 2 * GIB, (size - 1) * GIB);
        let live = format!("allocate,0x100,{},0,,", (size - 2) * GIB);
        let log = folder.file("a.csv", format!("{header},Error,Room\n1,0,{live}\n1,0,{failed}\n"));
        let (data, notes) = report(&folder, &log, &[]);
        assert_eq!(data["device"], format!("simulated {size}.00 GiB device (as recorded)"));
        assert!(!notes.contains("warning") && notes.contains("--overflow"), "{notes}");
    }
}

#[test]
fn a_trace_that_outgrows_an_assumed_device_asks_for_the_real_size() {
    let folder = Folder::new();
    let log = folder.file("a.csv", format!("{HEADER}1,0,allocate,0x100,{},0\n", 100 * GIB));
    assert!(report(&folder, &log, &[]).1.contains("Pass the real size"));
    assert!(!report(&folder, &log, &["--device-memory", "24GiB"]).1.contains("real size"));
    assert!(!report(&folder, &log, &["--device-memory", "140GiB"]).1.contains("warning"));
}

#[test]
fn an_overflow_is_recommended_only_where_it_would_help() {
    let overflow = |data: Value| data["failures"]["overflow"]["needed_bytes"].as_u64();
    let (data, _) = report(&Folder::new(), &input("graph-pool-oom.pickle"), &[]);
    // It lacks 1,000 MiB, and the margin is 1/64 of 8,000.
    assert!((1125 * MIB..1140 * MIB).contains(&overflow(data).unwrap()));
    let (data, notes) = report(&Folder::new(), &input("out-of-memory.pickle"), &[]);
    assert!(overflow(data).is_none() && notes.contains("fragmentation"), "{notes}");
    assert_eq!(overflow(report_on(&[segment(1, 100, 100, [0, 0])], &[oom(1 << 20, 10)]).0), None);
}
