//! Finds a log's header, and its columns.

use std::io::BufRead;

use super::rows::{Lines, Row, is_blank};
use super::{ReadError, limits};

/// Where the columns that matter are.
#[derive(Clone, Copy)]
pub struct Columns {
    pub action: usize,
    pub pointer: usize,
    pub size: usize,
    pub stream: usize,
    pub thread: Option<usize>,
    /// This and the next three are in cuslab's own recordings.
    pub site: Option<usize>,
    pub label: Option<usize>,
    pub error: Option<usize>,
    pub room: Option<usize>,
    /// The number of columns, up to the last that has a name.
    pub count: usize,
}

const DEBUG_LOG: &str = "this is RMM's debug log, which lists no allocations. To record its allocation log, \
    call rmm.reinitialize(logging=True, log_file_name=\"log.csv\") in Python, or wrap the resource in a \
    logging_resource_adaptor in C++";

/// Each of its lines begins with a thread, a time and a level, as in `[1][16:47:00:093520][info  ]`.
fn is_from_debug_log(line: &[u8]) -> bool {
    let mut fields = line.split(|&byte| byte == b']').map(|field| field.strip_prefix(b"["));
    let mut next = |is_wanted: fn(&u8) -> bool| {
        fields
            .next()
            .flatten()
            .is_some_and(|it| !it.is_empty() && it.trim_ascii().iter().all(is_wanted))
    };
    next(u8::is_ascii_digit)
        && next(|it| it.is_ascii_digit() || *it == b':')
        && next(u8::is_ascii_alphabetic)
}

/// Skips to the header, and returns a parser for its delimiter.
pub fn find_header(lines: &mut Lines<impl BufRead>) -> Result<(Row, Columns), ReadError> {
    let (mut titles, mut blank_bytes) = (0, 0);
    let mut near_miss = None;
    while titles <= limits::TITLE.0 && lines.advance()? {
        let here = |error: ReadError| error.at("line", lines.number);
        if is_blank(&lines.text) {
            blank_bytes += lines.text.len() as u64;
            limits::BLANK.check(blank_bytes).map_err(here)?;
            continue;
        }
        for delimiter in *b",;\t" {
            let mut row = Row::new(delimiter);
            row.feed(&lines.text).map_err(here)?;
            match Columns::of(&row) {
                Ok(Some(columns)) => return Ok((row, columns)),
                Ok(None) => {}
                Err(error) => near_miss = near_miss.or(Some(here(error))),
            }
        }
        if is_from_debug_log(&lines.text) {
            near_miss = near_miss.or(Some(ReadError::new(DEBUG_LOG)));
        }
        titles += 1;
    }
    Err(near_miss.unwrap_or_else(|| {
        ReadError::new(format!(
            "not a PyTorch snapshot or an RMM log: no header with Action, Pointer, Size and \
             Stream within {} lines of the start",
            limits::TITLE.0
        ))
    }))
}

impl Columns {
    /// Returns `None` for a row that does not resemble a header.
    pub fn of(row: &Row) -> Result<Option<Self>, ReadError> {
        const NAMES: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];
        let fields = || 0..row.field_count();
        let named = |name: &'static str| {
            fields().filter(move |&index| row.field(index).eq_ignore_ascii_case(name.as_bytes()))
        };
        if row.is_open() || NAMES.into_iter().flat_map(named).count() < 2 {
            return Ok(None);
        }
        let [action, pointer, size, stream] =
            NAMES.map(|name| match named(name).collect::<Vec<_>>()[..] {
                [index] => Ok(index),
                [] => Err(ReadError::new(format!("the header has no {name} column"))),
                _ => Err(ReadError::new(format!("the header has more than one {name} column"))),
            });
        Ok(Some(Self {
            action: action?,
            pointer: pointer?,
            size: size?,
            stream: stream?,
            thread: named("Thread").next(),
            site: named("Site").next(),
            label: named("Label").next(),
            error: named("Error").next(),
            room: named("Room").next(),
            count: fields().rfind(|&index| !row.field(index).is_empty()).map_or(0, |last| last + 1),
        }))
    }
}
