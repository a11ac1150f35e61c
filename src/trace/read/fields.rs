//! The values in a log's fields.

#[derive(Clone, Copy)]
pub enum Action {
    Allocate,
    Free,
    Failure,
}

pub const ACTIONS: [(&[u8], Action); 3] = [
    (b"allocate", Action::Allocate),
    (b"free", Action::Free),
    (b"allocate failure", Action::Failure),
];

pub fn parse_action(text: &[u8]) -> Option<Action> {
    let known = ACTIONS.iter().find(|(name, _)| text.eq_ignore_ascii_case(name));
    known.map(|&(_, action)| action)
}

/// Parses a pointer or a stream. A spreadsheet may have taken it for a number, and added `.0`.
pub fn parse_handle(text: &[u8]) -> Option<u64> {
    match text {
        [b'0', b'x' | b'X', digits @ ..] => parse_digits(digits, 16),
        _ if text.eq_ignore_ascii_case(b"(nil)") => Some(0),
        _ => parse_digits(without_fraction(text), 16),
    }
}

/// Parses a size. A data frame may have written it as a float, with `.0` after it.
pub fn parse_size(text: &[u8]) -> Option<u64> {
    parse_digits(without_fraction(text), 10)
}

/// Removes `.0` or `.00`. With three zeros, the point could be a thousands separator.
fn without_fraction(text: &[u8]) -> &[u8] {
    text.strip_suffix(b".0").or(text.strip_suffix(b".00")).unwrap_or(text)
}

/// Removes the apostrophe that keeps a spreadsheet from taking text for a formula.
pub fn parse_text(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"'").unwrap_or(text)
}

/// Splits a call site into its file and its line.
pub fn parse_site(text: &[u8]) -> (&[u8], u32) {
    let split = |colon: usize| {
        Some((&text[..colon], parse_digits(&text[colon + 1..], 10)?.try_into().ok()?))
    };
    memchr::memrchr(b':', text).and_then(split).unwrap_or((text, 0))
}

fn parse_digits(text: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(text).ok()?, radix).ok()
}
