//! Pages and events for other processes. One process plays both parts here.
//!
//! An exported page is a real file descriptor, so that it can be sent and closed. It is one end of a
//! pair of sockets, and the other end tells when its last copy has been closed.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use crate::model::event_name;
use crate::{Driver, Failure, Out};

pub const FILE_DESCRIPTOR: u32 = 1;

/// By the inode of the end that was given out: the other end, and the model's descriptor.
#[derive(Default)]
pub struct Exports(HashMap<u64, (UnixStream, i32)>);

/// `CUipcEventHandle`.
#[repr(C)]
pub struct EventName([u8; 64]);

fn inode(descriptor: i32) -> Option<u64> {
    fs::metadata(format!("/proc/self/fd/{descriptor}")).ok().map(|file| file.ino())
}

impl Driver {
    pub fn note_closed_descriptors(&mut self) {
        let closed = self.exports.0.extract_if(|_, (ours, _)| matches!(ours.read(&mut [0]), Ok(0)));
        for (_, (_, descriptor)) in closed {
            self.model.memory.close(descriptor).expect("each is closed once");
        }
    }
}

export! {
    cuMemExportToShareableHandle(descriptor: Out<i32>, page: u64, kind: u32, _flags: u64) |cu| {
        if kind != FILE_DESCRIPTOR {
            return Err(Failure::INVALID_VALUE);
        }
        let in_model = cu.model.with_memory(|memory| memory.export(page))?;
        let (ours, theirs) = UnixStream::pair().expect("the process has descriptors left");
        ours.set_nonblocking(true).expect("it is a socket");
        let theirs = theirs.into_raw_fd();
        cu.exports.0.insert(inode(theirs).expect("it is open"), (ours, in_model));
        descriptor.set(theirs);
    };
    cuMemImportFromShareableHandle(page: Out<u64>, descriptor: usize, kind: u32) |cu| {
        let known = inode(descriptor as i32).and_then(|inode| cu.exports.0.get(&inode));
        let &(_, in_model) = known.filter(|_| kind == FILE_DESCRIPTOR).ok_or(Failure::INVALID_VALUE)?;
        page.set(cu.model.memory.import(in_model)?);
    };

    cuIpcGetEventHandle(name: Out<EventName>, event: usize) |_| name.set(EventName(event_name(event)));
    cuIpcOpenEventHandle(event: Out<usize>, name: EventName) |cu| {
        cu.current()?;
        event.set(cu.model.open_event(name.0)?);
    };
}
