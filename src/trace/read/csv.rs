//! RMM's log format: `Thread,Time,Action,Pointer,Size,Stream`.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::BufRead;

use super::builder::{Builder, Event};
use super::error::quote;
use super::fields::{ACTIONS, Action, parse_action, parse_handle, parse_size};
use super::rows::{Lines, Row, is_blank};
use super::{ReadError, Trace, limits};

/// Reads a log. `cut` is set when `input` ends, if it is known to end too soon.
pub fn read(input: impl BufRead, cut: &Cell<bool>) -> Result<Trace, ReadError> {
    let mut lines = Lines::new(input);
    let (mut row, columns) = find_header(&mut lines)?;
    let mut log =
        Log { columns, builder: Builder::default(), streams: HashSet::new(), warning: None };
    let (mut row_line, mut row_bytes, mut blank_bytes) = (0, 0, 0);
    while lines.advance()? {
        if !row.is_open() {
            row_line = lines.number;
        }
        let here = |error: ReadError| error.at("line", row_line);
        if !row.is_open() && is_blank(&lines.text) {
            blank_bytes += lines.text.len() as u64;
            limits::BLANK.check(blank_bytes.saturating_sub(row_bytes)).map_err(here)?;
            continue;
        }
        row_bytes += lines.text.len() as u64;
        if row.is_open() {
            row.feed(&lines.text).map_err(|_| here(unclosed_quote()))?;
        } else {
            row.feed(&lines.text).map_err(here)?;
        }
        match (row.is_open(), lines.ended) {
            (true, false) if row_line == lines.number => return Ok(log.finish_cut(row_line)),
            (true, _) => {}
            (false, true) => log.push(&row).map_err(here)?,
            (false, false) if cut.get() || log.looks_cut(&row) => {
                return Ok(log.finish_cut(row_line));
            }
            (false, false) => log.push_unended(&row, row_line).map_err(here)?,
        }
    }
    if row.is_open() {
        return Err(unclosed_quote().at("line", row_line));
    }
    Ok(log.finish())
}

fn unclosed_quote() -> ReadError {
    ReadError::new("a quote is not closed")
}

/// Where the columns that matter are.
struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: usize,
    /// The number of columns, up to the last that has a name.
    count: usize,
}

/// Skips to the header, and returns a parser for its delimiter.
fn find_header(lines: &mut Lines<impl BufRead>) -> Result<(Row, Columns), ReadError> {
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
    fn of(row: &Row) -> Result<Option<Self>, ReadError> {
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
            count: fields().rfind(|&index| !row.field(index).is_empty()).map_or(0, |last| last + 1),
        }))
    }
}

/// The rows below the header.
struct Log {
    columns: Columns,
    builder: Builder,
    /// Every stream as the file spells it, by which to recognise one that is cut off.
    streams: HashSet<Vec<u8>>,
    warning: Option<String>,
}

impl Log {
    fn push(&mut self, row: &Row) -> Result<(), ReadError> {
        let Columns { action, pointer, size, stream, count } = self.columns;
        let found = row.field_count();
        let short = found <= action.max(pointer).max(size).max(stream);
        if short || (count..found).any(|index| !row.field(index).is_empty()) {
            return Err(ReadError::new(format!("expected {count} fields, found {found}")));
        }
        let invalid = |index, name: &str, expected: &str| {
            ReadError::new(format!("{name} {} is not {expected}", quote(row.field(index))))
        };
        let handle = |index, name| {
            parse_handle(row.field(index))
                .ok_or_else(|| invalid(index, name, "a 64-bit hexadecimal number"))
        };
        let free = match parse_action(row.field(action)) {
            Some(Action::Allocate) => false,
            Some(Action::Free) => true,
            Some(Action::Failure) => return Ok(()),
            None => {
                return Err(invalid(action, "Action", "allocate, free or allocate failure"));
            }
        };
        self.builder.push(Event {
            free,
            pointer: handle(pointer, "Pointer")?,
            size: parse_size(row.field(size))
                .ok_or_else(|| invalid(size, "Size", "a 64-bit number of bytes in plain digits"))?,
            stream: handle(stream, "Stream")?,
        })?;
        if !self.streams.contains(row.field(stream)) {
            self.streams.insert(row.field(stream).to_vec());
        }
        Ok(())
    }

    /// Whether a last row that has no line ending is visibly incomplete.
    fn looks_cut(&self, row: &Row) -> bool {
        let Columns { action, pointer, size, stream, count } = self.columns;
        if row.field_count() != count {
            return row.field_count() < count;
        }
        let column = count - 1;
        let text = row.field(column);
        let starts = |whole: &[u8]| {
            whole.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text))
        };
        let partial_handle = parse_handle(text).is_none() && (starts(b"0x") || starts(b"(nil)"));
        if column == stream {
            partial_handle
                || (!self.streams.contains(text) && self.streams.iter().any(|known| starts(known)))
        } else if column == action {
            parse_action(text).is_none() && ACTIONS.iter().any(|(name, _)| starts(name))
        } else {
            (column == pointer && partial_handle) || (column == size && text.is_empty())
        }
    }

    /// Takes a last row that has no line ending and looks whole.
    fn push_unended(&mut self, row: &Row, line: u64) -> Result<(), ReadError> {
        if [self.columns.pointer, self.columns.size].contains(&(row.field_count() - 1)) {
            self.warning =
                Some(format!("line {line} has no line ending, so its last number may be cut off"));
        }
        self.push(row)
    }

    fn finish_cut(mut self, line: u64) -> Trace {
        self.warning = Some(format!("1 cut-off line left out: line {line}, the last"));
        self.finish()
    }

    fn finish(self) -> Trace {
        let mut trace = self.builder.finish();
        trace.warnings.extend(self.warning);
        trace
    }
}
