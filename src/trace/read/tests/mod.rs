mod csv;
mod history;
mod snapshot;

use std::io::Write;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};

use super::limits::FILE;
use super::{Limited, Trace};

fn read(bytes: impl AsRef<[u8]>) -> Trace {
    Trace::from_reader(bytes.as_ref()).unwrap()
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, cause: &str) {
    let message = Trace::from_reader(bytes.as_ref()).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
    assert!(message.len() < 300 && !message.contains(char::is_control), "{message:?}");
}

fn pickle(value: &serde_json::Value) -> Vec<u8> {
    serde_pickle::to_vec(value, Default::default()).unwrap()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn recorded_traces_give_their_known_figures() {
    for (name, allocations, peak) in [
        ("gpt2-train.csv.gz", 34_671, 12_949_676_040),
        ("llama-generate.csv.gz", 77_309, 3_184_696_668),
        ("resnet-train.csv.gz", 15_633, 7_469_083_039),
        ("gnn-train.csv.gz", 13_898, 5_737_727_320),
        ("serve-4-streams.csv.gz", 30_621, 2_145_829_512),
        ("cupy-analytics.csv.gz", 9_019, 2_976_395_295),
        ("pytorch-snapshot.pickle", 1_011, 586_788_884),
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("traces").join(name);
        let mut progress = (0, 0);
        let trace = Trace::open(&path, &mut |read, size| progress = (read, size)).unwrap();
        assert_eq!((trace.allocations, trace.peak_live_bytes), (allocations, peak), "{name}");
        assert_eq!(trace.warnings, [""; 0], "{name}");
        let size = path.metadata().unwrap().len();
        assert_eq!(progress, (size, size), "{name}");

        let mut sizes = vec![0; trace.slots];
        for op in trace.ops {
            let (before, after) = if op.free { (op.size, 0) } else { (0, op.size) };
            assert_eq!(std::mem::replace(&mut sizes[op.slot as usize], after), before, "{name}");
        }
        assert!(sizes.iter().all(|&size| size == 0), "{name}");
    }
}

#[test]
fn a_size_limit_admits_exactly_that_size() {
    let mut limit = FILE;
    limit.0 = 4;
    let copy = |bytes: &[u8]| std::io::copy(&mut Limited::new(bytes, limit), &mut std::io::sink());
    assert_eq!(copy(b"1234").unwrap(), 4);
    assert_eq!(copy(b"12345").unwrap_err().to_string(), "over the limit of 4 bytes in a file");
}
