use super::super::Op;
use super::{assert_refused, gzip, read};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,0.1,allocate,0xa0,100,0x5f1
1,0.2,allocate,0xb0,20,0
1,0.3,free,0xa0,100,0
1,0.4,allocate,0xa0,30,0x5f1
";

#[test]
fn slots_are_reused_and_leftovers_freed_in_allocation_order() {
    let op = |size, slot, stream, free| Op { size, slot, stream, free };
    let trace = read(LOG);
    assert_eq!(
        trace.ops,
        [
            op(100, 0, 1, false),
            op(20, 1, 0, false),
            op(100, 0, 0, true),
            op(30, 0, 1, false),
            op(20, 1, 0, true),
            op(30, 0, 1, true),
        ]
    );
    assert_eq!((trace.slots, trace.allocations, trace.peak_live_bytes), (2, 3, 120));
    assert_eq!(trace.streams, ["0x0", "0x5f1"]);
}

#[test]
fn spelling_does_not_change_the_result() {
    let lines = |edit: fn(&str) -> String| LOG.lines().map(|line| edit(line) + "\n").collect();
    for text in [
        LOG.replace('\n', "\r\n"),
        LOG.replace('\n', "\r"),
        LOG.replace('\n', "\n\n,,,\n \n"),
        LOG.replace(',', ";"),
        LOG.replace(',', "\t"),
        LOG.replace(',', " , "),
        LOG.replace("0.2", "\"two,\n\nlines\""),
        LOG.replace(",100,", ",100.0,"),
        LOG.replace(",0\n", ",0.0\n"),
        format!("[INFO] starting\n{LOG}"),
        format!("{{\"level\": \"info\"}}\n{LOG}"),
        format!("<run 3>\n{LOG}"),
        LOG.to_uppercase(),
        LOG.trim_end().to_owned(),
        format!("\u{feff}{LOG}"),
        format!("\"Run 3\nAction,Size\n\n{LOG}"),
        lines(|line| format!("\"{}\"", line.replace(',', "\", \""))),
        lines(|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        lines(|line| format!("{line},note,")),
    ] {
        assert_eq!(read(&text), read(LOG), "{text:?}");
    }
}

#[test]
fn encoding_and_compression_do_not_change_the_result() {
    for text in [LOG.to_owned(), format!("\u{feff}{LOG}")] {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(read(text.encode_utf16().flat_map(unit).collect::<Vec<_>>()), read(LOG));
        }
    }
    assert_eq!(read([gzip(&LOG[..50]), gzip(&LOG[50..])].concat()), read(LOG));
}

#[test]
fn a_header_alone_is_an_empty_trace() {
    let trace = read(HEADER.trim_end());
    assert_eq!((trace.ops.len(), trace.slots, trace.streams.len()), (0, 0, 1));
    assert_eq!(trace.warnings, ["the log has no rows"]);
}

#[test]
fn failures_null_pointers_and_zero_sizes_are_not_replayed() {
    let rows = "1,1,allocate failure,(nil),9,0\n1,1,allocate,(nil),0,0\n1,1,free,(nil),0,0\n\
                1,1,allocate,0xb0,0,0\n1,1,free,0xb0,0,0\n";
    let trace = read(format!("{LOG}{rows}"));
    assert_eq!((trace.ops, trace.warnings), (read(LOG).ops, vec![]));
    assert_eq!(Vec::from_iter(trace.failures.iter().map(|it| (it.position, it.size))), [(4, 9)]);
}

#[test]
fn odd_frees_are_counted() {
    let trace = read(format!("{LOG}1,1,free,0xb0,21,0\n1,1,free,0xb0,20,0\n1,1,free,0xb0,20,0\n"));
    assert_eq!(trace.ops, read(LOG).ops);
    assert!(trace.warnings[0].starts_with("2 frees left out, since the block was free already"));
    assert!(trace.warnings[1].starts_with("1 free with another size"));
}

#[test]
fn a_free_with_no_allocation_is_of_a_block_from_before_the_log() {
    let trace = read(format!("{LOG}1,1,free,0x1,8,0\n1,1,allocate,0x1,5,0\n"));
    assert_eq!((trace.allocations, trace.peak_live_bytes, trace.earlier_blocks), (5, 128, 1));
    assert_eq!(trace.ops[0], Op { size: 8, slot: 2, stream: 0, free: false });
    assert!(trace.warnings[0].contains("earlier peaks are unknown"));
    assert_refused(format!("{LOG}1,1,free,0x1,{},0\n", u64::MAX), "the live bytes overflow");
}

#[test]
fn other_programs_lines_are_skipped_and_counted() {
    for line in [
        "2026-01-05 09:00:00,123 INFO stage 3, 12 rows, \"done\"",
        "[W] 6\" of memory at 0x7f00 is in use",
        "{\"level\":\"info\",\"action\":\"free\",\"at\":1}",
        "a,b,c,d,e,f",
        "42",
    ] {
        let trace = read(LOG.replace('\n', &format!("\n{line}\n")));
        assert_eq!(trace.ops, read(LOG).ops, "{line}");
        assert!(trace.warnings[0].starts_with("5 lines skipped"), "{line}");
    }
    let endless = gzip("x\n".repeat(1 << 20)).repeat(1000);
    assert_refused([gzip(HEADER), endless].concat(), "lines that are not rows");
}

#[test]
fn a_last_line_cut_anywhere_is_left_out() {
    let last = "1,\"0.5\",allocate,0xc0,4096,0x5f1";
    // A stream cut down to "0" is the null stream as this log spells it.
    for length in (1..last.len()).filter(|&length| !last[..length].ends_with(",0")) {
        let trace = read(format!("{LOG}{}", &last[..length]));
        assert_eq!(trace.ops, read(LOG).ops, "{length}");
        assert_eq!(trace.warnings, ["1 cut-off line left out: line 6, the last"]);
    }
}

#[test]
fn a_final_size_that_may_be_cut_is_kept_with_a_warning() {
    let trace = read("Action,Pointer,Stream,Size\nallocate,0x1,0,40");
    assert_eq!(trace.peak_live_bytes, 40);
    assert!(trace.warnings[0].contains("may be cut off"));
}

#[test]
fn a_cut_gzip_stream_gives_its_whole_lines() {
    let member = gzip(format!("{LOG}1,0.5,allocate,0xc0,4096,0x7"));
    let trace = read(&member[..member.len() - 8]);
    assert_eq!(trace.ops, read(LOG).ops);
    assert_eq!(trace.warnings[1], "the gzip stream is cut short");
    assert_refused(&member[..12], "the gzip stream is cut short");
}

#[test]
fn bad_rows_are_refused_with_line_and_cause() {
    for (row, cause) in [
        ("1,1,grow,0x1,8,0", "Action \"grow\""),
        ("1,1,allocate,0xg,8,0", "Pointer \"0xg\""),
        ("1,1,allocate,0x1,1.000,0", "Size \"1.000\""),
        ("1,1,allocate,0x1,-8,0", "Size \"-8\""),
        ("1,1,allocate,0x1,8,\x1b[2J", "Stream \"\\u{1b}[2J\""),
        (&format!("1,1,allocate,0x1,{},0", "9".repeat(999)), "Size \"999"),
        ("1,1,allocate,0x1,1,024,0", "expected 6 fields, found 7"),
        ("1,1,allocate", "expected 6 fields, found 3"),
        ("1,1,allo", "expected 6 fields, found 3"),
        ("cate,0x1,8,0", "expected 6 fields, found 4"),
        ("allocate,0x1,8,0", "expected 6 fields, found 4"),
        ("note,\"1\n1,1,free,0xb0,20,0\n\"", "expected 6 fields, found 2"),
        (HEADER, "a second header"),
        ("1,\"1,allocate,0x1,8,0\n1,1,free,0x1,8,0", "a quote is not closed"),
        ("1,1,allocate,0xb0,8,0", "0xb0 is allocated while it is still live"),
        ("1,1,allocate,0x1,18446744073709551615,0", "the live bytes overflow"),
    ] {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("{LOG}\n{row}\n").replace('\n', ending);
            assert_refused(text, &format!("line 7: {cause}"));
        }
    }
    assert_refused(format!("{LOG}1,1,allocate,0x1,8,main"), "line 6: Stream");
}

#[test]
fn other_files_are_refused() {
    assert_refused("", "the file is empty");
    assert_refused("hello\n", "no header");
    assert_refused("Action,Pointer,Size\n", "line 1: the header has no Stream column");
    assert_refused("Action,Pointer,Size,size,Stream\n", "more than one Size column");
    let mut damaged = gzip(LOG);
    *damaged.iter_mut().nth_back(5).unwrap() ^= 1;
    assert_refused(damaged, "damaged gzip data");
}

#[test]
fn gzip_bombs_are_refused() {
    for (filler, cause) in [(0, "bytes in a row"), (b'\n', "bytes of blank rows")] {
        let bomb = gzip(vec![filler; 1 << 20]).repeat(1000);
        assert_refused(&bomb, cause);
        assert_refused([gzip(HEADER), bomb].concat(), cause);
    }
}
