//! Finds the pickle inside a page that `torch.cuda._memory_viz` wrote.
//!
//! Such a page has a script with `local_files = [{"name": "snapshot.pickle", "base64": "..."}]`.

use std::io::{self, BufRead, Read};

use base64::prelude::BASE64_STANDARD;
use base64::read::DecoderReader;
use memchr::memmem::find;

use crate::trace::read::ReadError;

/// Returns the bytes of the pickle. `head` is a copy of the start of `page`.
pub fn pickle(head: &[u8], mut page: impl BufRead) -> Result<impl Read, ReadError> {
    let after =
        |from: usize, text: &str| Some(from + find(&head[from..], text.as_bytes())? + text.len());
    let start = ["local_files", "\"base64\"", "\""].into_iter().try_fold(0, after);
    let start = start.ok_or_else(|| ReadError::new("the page holds no PyTorch snapshot"))?;
    io::copy(&mut page.by_ref().take(start as u64), &mut io::sink())?;
    Ok(DecoderReader::new(UntilQuote(page), &BASE64_STANDARD))
}

struct UntilQuote<R>(R);

impl<R: BufRead> Read for UntilQuote<R> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let available = self.0.fill_buf()?;
        let available = &available[..available.len().min(buf.len())];
        let count = memchr::memchr(b'"', available).unwrap_or(available.len());
        buf[..count].copy_from_slice(&available[..count]);
        self.0.consume(count);
        Ok(count)
    }
}
