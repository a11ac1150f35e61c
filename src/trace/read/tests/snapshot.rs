use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{assert_refused, gzip, pickle, read};

fn event(action: &str, addr: u64, size: u64) -> Value {
    json!({"action": action, "addr": addr, "size": size, "stream": 7, "frames": [{"line": 1}]})
}

/// A snapshot of one 8-byte allocation, with the opcodes of one more value beside its history.
fn snapshot_beside(value: &[u8]) -> Vec<u8> {
    let history = b"\x8c\x0ddevice_traces]]}(\x8c\x06action\x8c\x05alloc\
                    \x8c\x04addrK\x01\x8c\x04sizeK\x08\x8c\x06streamK\x00uaa";
    [b"\x80\x04}(\x8c\x06frames", value, history, b"u."].concat()
}

#[test]
fn the_busiest_device_is_read() {
    let busy = [
        event("segment_alloc", 1 << 46, 4096),
        event("alloc", 1 << 46, 100),
        event("free_requested", 1 << 46, 100),
        json!({"action": "oom", "size": 9, "device_free": 1}),
        event("alloc", 1 << 47, 60),
        event("free_completed", 1 << 46, 100),
    ];
    let bytes = pickle(&json!({"device_traces": [[event("alloc", 1, 999)], [], busy]}));
    let trace = read(&bytes);
    assert_eq!((trace.allocations, trace.peak_live_bytes), (2, 100));
    assert_eq!(trace.streams, ["0x0", "0x7"]);
    assert!(trace.warnings[0].contains("devices 0, 2; device 2 is read"));
    assert_eq!(read(gzip(&bytes)), trace);
}

#[test]
fn a_snapshot_of_nothing_says_how_to_record_one() {
    for value in [json!({"segments": []}), json!({"device_traces": [[], []]})] {
        assert_refused(pickle(&value), "_record_memory_history()");
    }
}

#[test]
fn bad_events_are_refused() {
    let refused =
        |event, cause| assert_refused(pickle(&json!({"device_traces": [[event]]})), cause);
    refused(json!({"action": "alloc", "size": 1}), "device 0, event 1: addr is missing");
    refused(json!({"action": "alloc", "addr": 1, "size": -1}), "size is not a whole number");
    refused(json!(null), "action is missing");
    assert_refused(pickle(&json!({"weights": []})), "not a PyTorch snapshot");
    assert_refused(r#"{"segments": 3}"#, "segments is not a list");
    assert_refused(r#"{"segments": [{"address": 1}]}"#, "segment 1: total_size is missing");
    assert_refused(r#"{"segments": ["#, "cannot read the JSON: EOF");
    assert_refused("<html></html>", "the page holds no PyTorch snapshot");
}

#[test]
fn a_pickle_cut_anywhere_is_refused() {
    let bytes = snapshot_beside(b"N");
    for length in 2..bytes.len() {
        assert_refused(&bytes[..length], "the pickle is cut short");
    }
}

#[test]
fn shared_values_are_not_expanded() {
    // Each pair refers twice to the one before, which spells out to 2^200 values.
    let mut value = b"(]\x94".to_vec();
    for index in 0..200 {
        value.extend([b'h', index, b'h', index, 0x86, 0x94]);
    }
    value.push(b't');
    assert_eq!(read(snapshot_beside(&value)).peak_live_bytes, 8);
}

#[test]
fn hostile_pickles_are_refused() {
    let many = |opcode: u8| vec![opcode; 100_000];
    for (value, cause) in [
        ([vec![b'N'], many(0x85)].concat(), "levels of nesting"),
        ([many(b']'), many(b'a')].concat(), "levels of nesting"),
        (many(b'('), "levels of nesting"),
        (b"X\xff\xff\xff\xff".to_vec(), "bytes in a string"),
        (b"Nr\xff\xff\xff\xff".to_vec(), "damaged"),
        (b"h\x09".to_vec(), "damaged"),
        (b"]2".to_vec(), "opcode 0x32"),
        (b"cbuiltins\nlist\n".to_vec(), "opcode 0x63"),
    ] {
        assert_refused(snapshot_beside(&value), cause);
    }
    assert_refused(snapshot_beside(b"N").repeat(2), "more data follows");
    assert_refused([b"\x80\x04(", &many(b'N')[..], b"tNa."].concat(), "not a PyTorch snapshot");
}

#[test]
fn a_list_that_is_shared_counts_each_time() {
    // Each of 100,000 devices has the same 100,000 events.
    let many = |reference: &[u8]| reference.repeat(99_999);
    let event = b"}\x94\x8c\x06action\x8c\x01xs";
    let start = b"\x80\x04}\x8c\x0ddevice_traces](]\x94(";
    let bytes = [&start[..], event, &many(b"h\x01"), b"e", &many(b"h\x00"), b"es."].concat();
    assert_refused(bytes, "events, segments and blocks");
}

#[test]
fn json_past_a_limit_is_refused() {
    for (start, filler, cause) in [
        ("{\"a\": ", "[", "levels of nesting"),
        ("{\"a\": \"", "x", "bytes in a string"),
        ("{\"a\": ", " ", "bytes in a string"),
        ("{\"a\": [", "0,", "events, segments and blocks"),
    ] {
        assert_refused([gzip(start), gzip(filler.repeat(1 << 20)).repeat(1000)].concat(), cause);
    }
}

#[test]
fn every_way_of_saving_gives_the_same_trace() {
    let frames = json!([{"filename": "é.py", "line": 4, "name": "f"}, {"filename": "b.py"}]);
    let first =
        json!({"action": "alloc", "addr": 1u64 << 63, "size": 5, "stream": 0, "frames": frames});
    let snapshot =
        json!({"other": [{"frames": frames}], "device_traces": [[first, event("alloc", 1, 9)]]});
    let page = |padding: usize| {
        let base64 = BASE64_STANDARD.encode([pickle(&snapshot), vec![0; padding]].concat());
        format!("\n<!DOCTYPE html>\r\nconst local_files = [{{\"base64\":\"{base64}\"}}]\n")
            .into_bytes()
    };
    let json = format!("\u{feff}{snapshot:#}");
    let utf16 = json.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [pickle(&snapshot), gzip(&json), utf16, page(0), page(1), page(2), gzip(page(3))] {
        let trace = read(bytes);
        assert_eq!((trace.peak_live_bytes, trace.warnings.len()), (14, 0));
        let frames = trace.origins.get(trace.origin(0)).frames.iter();
        let frames = frames.map(|frame| (trace.origins.text(frame.file), frame.line));
        assert_eq!(Vec::from_iter(frames), [("é.py", 4), ("b.py", 0)]);
    }
}

#[test]
fn the_segments_of_older_releases_are_read_alone() {
    let history =
        json!([{"addr": 1024, "real_size": 500, "frames": [{"filename": "a.py", "line": 2}]}]);
    let blocks = json!([
        {"size": 512, "state": "inactive"},
        {"size": 512, "state": "active_allocated", "history": history},
        {"size": 1024, "state": "active_allocated"},
    ]);
    let segments = json!([{"device": 3, "address": 512, "total_size": 2048, "blocks": blocks}]);
    let trace = read(segments.to_string());
    assert_eq!((trace.peak_live_bytes, trace.kept_blocks), (1524, 2));
    assert_eq!(trace.origins.get(trace.origin(0)).frames[0].line, 2);
}

#[test]
fn the_device_is_what_was_held_and_free_at_a_failure() {
    let oom = json!({"action": "oom", "size": 900, "device_free": 50});
    let history = [event("segment_free", 8, 300), oom, event("segment_alloc", 8, 40)];
    let segment = |address, size| json!({"address": address, "total_size": size, "blocks": []});
    let segments = [segment(8, 40), segment(4096, 500)];
    let trace = read(json!({"segments": segments, "device_traces": [history]}).to_string());
    assert_eq!((trace.failures[0].room, trace.device_bytes), (Some(550), Some(800)));
    assert!(trace.warnings[0].contains("earlier peaks are unknown"));
}
