//! The names in the header for kernels and in the Python modules. Running them needs a GPU, so these
//! tests read their text.

use cuslab::DeviceHeap;

use crate::c_abi::STATS_FIELDS;
use crate::support::source;

/// The identifiers in a text, in order.
fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).collect()
}

#[test]
fn the_header_for_kernels_has_its_names() {
    let header = source("include/cuslab_heap.cuh");
    assert_eq!(header, DeviceHeap::HEADER);
    let code =
        Vec::from_iter(header.lines().map(|line| line.split("//").next().unwrap())).join(" ");
    let names = [
        "CUSLAB_HEAP_CUH",
        "CUSLAB_HEAP_SIZES",
        "CUSLAB_HEAP_SMALLEST",
        "CUSLAB_HEAP_LARGEST",
        "CUSLAB_HEAP_CHUNK",
        "CUSLAB_HEAP_COUNT_BITS",
        "CUSLAB_HEAP_COUNT_MASK",
        "CUSLAB_HEAP_GUESSES",
        "cuslab_heap",
        "cuslab_heap_chunk",
    ];
    for name in names {
        assert!(words(&code).contains(&name), "{name} is missing");
    }
    let dense = String::from_iter(code.split_whitespace());
    for start in ["void*cuslab_heap_alloc(cuslab_heap*", "voidcuslab_heap_free(cuslab_heap*"] {
        assert!(dense.contains(start), "{start} is missing");
    }
}

/// Asserts that the module defines the function. Its parameters must begin with `expected`, in
/// which a trailing `=` marks one with a default value, and any others must be optional.
#[track_caller]
fn assert_defines(module: &str, function: &str, expected: &[&str]) {
    let is_as_expected = |(at, start): (usize, &str)| {
        let found = parameters(&module[at + start.len()..]);
        let same = |(found, expected): (&String, &&str)| {
            found == expected || found.strip_suffix('=') == Some(expected)
        };
        let optional = |found: &String| found.ends_with('=') || found.starts_with(['*', '/']);
        found.len() >= expected.len()
            && found.iter().zip(expected).all(same)
            && found[expected.len()..].iter().all(optional)
    };
    let defined = module.match_indices(&format!("def {function}(")).any(is_as_expected);
    assert!(defined, "there is no {function} that takes {expected:?}");
}

/// The parameters in a text that starts after a function's opening parenthesis.
fn parameters(text: &str) -> Vec<String> {
    let (mut outermost, mut depth) = (String::new(), 0);
    for c in text.chars() {
        match c {
            ')' if depth == 0 => break,
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            _ if depth == 0 && !c.is_whitespace() => outermost.push(c),
            _ => {}
        }
    }
    let name = |parameter: &str| {
        let default = if parameter.contains('=') { "=" } else { "" };
        format!("{}{default}", parameter.split([':', '=']).next().unwrap())
    };
    outermost.split_terminator(',').map(name).collect()
}

#[test]
fn the_python_library_has_its_classes_and_methods() {
    let module = source("examples/python/cuslab.py");
    let words = words(&module);
    for pair in [["class", "Stats"], ["class", "Library"], ["self", "path"], ["self", "c"]] {
        assert!(words.windows(2).any(|found| found == pair), "{pair:?} is missing");
    }
    let mut rest = words.iter();
    for field in STATS_FIELDS {
        assert!(rest.any(|&word| word == field), "{field} is missing or out of order");
    }
    assert_defines(&module, "__init__", &["self", "path"]);
    assert_defines(&module, "malloc", &["self", "size", "device", "stream"]);
    assert_defines(&module, "free", &["self", "address", "device", "stream"]);
    assert_defines(&module, "record_stream", &["self", "address", "stream"]);
    assert_defines(&module, "trim", &["self", "device="]);
    assert_defines(&module, "stats", &["self", "device="]);
}

#[test]
fn the_python_adapters_have_their_functions() {
    let cupy = source("examples/python/cuslab_cupy.py");
    assert_defines(&cupy, "install", &["library"]);
    assert_defines(&cupy, "record_stream", &["library", "array", "stream"]);
    assert_defines(&source("examples/python/cuslab_torch.py"), "install", &["library"]);
}
