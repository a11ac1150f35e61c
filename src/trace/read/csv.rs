//! RMM's log format: `Thread,Time,Action,Pointer,Size,Stream`.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::BufRead;

use super::builder::{Builder, Event, PER_THREAD_STREAM, Stream};
use super::error::{counted, quote};
use super::fields::*;
use super::header::{Columns, find_header};
use super::origins::{Frame, Origin, OriginId, Origins, Text};
use super::rows::{Lines, Row, is_blank};
use super::{Failure, ReadError, Trace, limits, pool_error};

/// Reads a log. `cut` is set when `input` ends, if it is known to end too soon.
pub fn read(input: impl BufRead, cut: &Cell<bool>) -> Result<Trace, ReadError> {
    let mut lines = Lines::new(input);
    let (mut row, columns) = find_header(&mut lines)?;
    let mut log = Log::new(columns);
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
            (true, false) if row_line == lines.number => return log.finish_cut(row_line),
            (true, _) => {}
            (false, true) => log.push(&row, row_line).map_err(here)?,
            (false, false) if cut.get() || log.looks_cut(&row) => {
                return log.finish_cut(row_line);
            }
            (false, false) => log.push_unended(&row, row_line).map_err(here)?,
        }
    }
    if row.is_open() {
        return Err(unclosed_quote().at("line", row_line));
    }
    log.finish()
}

fn unclosed_quote() -> ReadError {
    ReadError::new("a quote is not closed")
}

/// The rows below the header.
struct Log {
    columns: Columns,
    builder: Builder,
    origins: Origins,
    /// Every stream as the file spells it, by which to recognise one that is cut off.
    streams: HashSet<Vec<u8>>,
    rows: u64,
    /// How many lines other programs wrote, and the number of the first.
    other_lines: Option<(u64, u64)>,
    warning: Option<String>,
}

impl Log {
    fn new(columns: Columns) -> Self {
        let (builder, origins, streams) = (Builder::new(), Origins::default(), HashSet::new());
        Self { columns, builder, origins, streams, rows: 0, other_lines: None, warning: None }
    }

    fn push(&mut self, row: &Row, line: u64) -> Result<(), ReadError> {
        if self.resembles_row(row) {
            self.rows += 1;
            return self.push_row(row);
        }
        if let Ok(Some(_)) = Columns::of(row) {
            return Err(ReadError::new("a second header begins another log; split the file here"));
        }
        let (count, _) = self.other_lines.get_or_insert((0, line));
        *count += 1;
        limits::OTHER_LINES.check(count.saturating_sub(self.rows))
    }

    /// Tells a row, even a damaged one, from a line that another program wrote to the same file.
    fn resembles_row(&self, row: &Row) -> bool {
        let Columns { action, pointer, thread, .. } = self.columns;
        let is_action = |text: &[u8]| parse_action(text).is_some();
        let is_pointer = |text: &[u8]| text.starts_with(b"0x") && parse_handle(text).is_some();
        let is_thread = |text: &[u8]| row.field_count() > 1 && parse_size(text).is_some();
        let fields = || (0..row.field_count()).map(|index| row.field(index));
        let is_number = |text: &[u8]| text.is_empty() || parse_handle(text).is_some();
        let ends_in_numbers = || row.field_count() > 2 && fields().skip(1).all(is_number);
        is_action(row.optional(Some(action)))
            || is_pointer(row.optional(Some(pointer)))
            // This is the end of a row whose start is lost.
            || (ends_in_numbers() && fields().any(is_pointer))
            || is_thread(row.optional(thread))
            || (fields().any(is_action) && fields().any(is_pointer))
            // A stray quote may have swallowed rows.
            || fields().any(|text| text.contains(&b'\n'))
    }

    fn push_row(&mut self, row: &Row) -> Result<(), ReadError> {
        let Columns { action, pointer, size, stream, count, .. } = self.columns;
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
        let action = parse_action(row.field(action))
            .ok_or_else(|| invalid(action, "Action", "allocate, free or allocate failure"))?;
        let size = parse_size(row.field(size))
            .ok_or_else(|| invalid(size, "Size", "a 64-bit number of bytes in plain digits"));
        let origin = self.origin(row)?;
        let push = match action {
            Action::Allocate => Builder::allocate,
            Action::Free => Builder::free,
            // A failure with no size tells nothing, and changes no other figure.
            Action::Failure => return size.map_or(Ok(()), |size| self.fail(row, size, origin)),
        };
        let (pointer, size) = (handle(pointer, "Pointer")?, size?);
        let handle = handle(stream, "Stream")?;
        let thread = self.text(row, self.columns.thread.filter(|_| handle == PER_THREAD_STREAM));
        push(
            &mut self.builder,
            Event { pointer, size, stream: Stream { handle, thread }, origin },
        )?;
        if !self.streams.contains(row.field(stream)) {
            self.streams.insert(row.field(stream).to_vec());
        }
        Ok(())
    }

    fn fail(&mut self, row: &Row, size: u64, origin: OriginId) -> Result<(), ReadError> {
        let error = self.text(row, self.columns.error);
        let room = parse_size(row.optional(self.columns.room));
        let failure = Failure { size, origin, room, error, ..Failure::default() };
        self.builder.fail(pool_error::with_figures(failure, self.origins.text(error)))
    }

    fn text(&mut self, row: &Row, column: Option<usize>) -> Text {
        match parse_text(row.optional(column)) {
            [] => Text::default(),
            text => self.origins.add_text(text),
        }
    }

    fn origin(&mut self, row: &Row) -> Result<OriginId, ReadError> {
        limits::MEMORY.check(self.origins.bytes())?;
        let label = self.text(row, self.columns.label);
        let frames: Box<[Frame]> = match parse_site(parse_text(row.optional(self.columns.site))) {
            ([], _) if label == Text::default() => return Ok(OriginId::default()),
            ([], _) => [].into(),
            (file, line) => {
                [Frame { file: self.origins.add_text(file), line, function: Text::default() }]
                    .into()
            }
        };
        Ok(self.origins.add(Origin { frames, label }))
    }

    /// Whether a last row that has no line ending is visibly incomplete.
    fn looks_cut(&self, row: &Row) -> bool {
        let Columns { action, pointer, size, stream, count, .. } = self.columns;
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
        self.push(row, line)
    }

    fn finish_cut(mut self, line: u64) -> Result<Trace, ReadError> {
        self.warning = Some(format!("1 cut-off line left out: line {line}, the last"));
        self.finish()
    }

    fn finish(self) -> Result<Trace, ReadError> {
        let mut trace = self.builder.finish(self.origins)?;
        let skipped = |(count, first)| {
            let lines = counted(count, "line");
            format!("{lines} skipped as another program's output; the first is line {first}")
        };
        trace.warnings.extend((self.rows == 0).then(|| "the log has no rows".to_owned()));
        trace.warnings.extend(self.other_lines.map(skipped));
        trace.warnings.extend(self.warning);
        Ok(trace)
    }
}
