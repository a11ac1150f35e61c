//! Assertions on results and messages.

use cudarc::driver::DevicePtr;
use cuslab::{Error, OutOfMemory};

use crate::rig::Outcome;

/// Downloads a buffer or a view on its own stream.
pub fn contents(buffer: &impl DevicePtr<u32>) -> Outcome<Vec<u32>> {
    let elements = buffer.stream().clone_dtoh(buffer)?;
    buffer.stream().synchronize()?;
    Ok(elements)
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(result: Result<T, Error>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(details)) => *details,
        other => panic!("memory did not run out: {other:?}"),
    }
}

#[track_caller]
pub fn assert_invalid<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::InvalidArgument(_))), "{result:?}");
}

/// Asserts that the text has each of `words`, in any letter case.
#[track_caller]
pub fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string().to_lowercase();
    for word in words {
        assert!(text.contains(&word.to_lowercase()), "{word:?} is not in {text:?}");
    }
}
