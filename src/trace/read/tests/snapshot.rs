use serde_json::{Value, json};

use super::{assert_refused, gzip, read};

fn pickle(value: Value) -> Vec<u8> {
    serde_pickle::to_vec(&value, Default::default()).unwrap()
}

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
    let bytes = pickle(json!({"device_traces": [[event("alloc", 1, 999)], [], busy]}));
    let trace = read(&bytes);
    assert_eq!((trace.allocations, trace.peak_live_bytes), (2, 100));
    assert_eq!(trace.streams, [0, 7]);
    assert!(trace.warnings[0].starts_with("2 devices have a history; only device 2"));
    assert_eq!(read(gzip(&bytes)), trace);
}

#[test]
fn a_snapshot_without_history_says_how_to_record_one() {
    for value in [json!({"segments": []}), json!({"device_traces": [[], []]})] {
        assert_refused(pickle(value), "_record_memory_history()");
    }
}

#[test]
fn bad_events_are_refused() {
    let refused = |event, cause| assert_refused(pickle(json!({"device_traces": [[event]]})), cause);
    refused(json!({"action": "alloc", "size": 1}), "device 0, event 1: addr is missing");
    refused(json!({"action": "alloc", "size": -1}), "not a PyTorch snapshot");
    refused(json!(null), "not a PyTorch snapshot");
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
