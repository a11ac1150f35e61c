//! Allocations, mapped pages, copies and memsets. Pinned and managed memory is real host memory.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::exports::FILE_DESCRIPTOR;
use crate::model::{GRANULARITY, Kind, Memory, Model, Touch};
use crate::streams::PER_THREAD;
use crate::{CAPACITY, Driver, Failure, Out, Result};

#[derive(Clone, Copy)]
pub struct Allocation {
    pub len: u64,
    pub kind: Kind,
    pub context: usize,
    /// Whether it is from `cuMemAllocAsync`.
    pub stream_ordered: bool,
    /// Whether a capture has made it. Its graph may use it at any time, so it is never freed.
    in_graph: bool,
}

#[derive(Default)]
pub struct Allocations(BTreeMap<u64, Allocation>);

impl Allocations {
    /// The start of the allocation that has a byte at `address`, and that allocation.
    pub fn around(&self, address: u64) -> Option<(u64, Allocation)> {
        let (&start, &found) = self.0.range(..=address).next_back()?;
        (address < start + found.len).then_some((start, found))
    }
}

/// A model whose device addresses lie above those of the host.
pub fn model() -> Model {
    const SKIPPED: u64 = 1 << 44;
    let mut model = Model::new(CAPACITY);
    let start = model.memory.reserve(SKIPPED).expect("the model has these addresses");
    model.memory.unreserve(start, SKIPPED).expect("they were just reserved");
    // The model takes every allocation for device 0's. `check_peers` knows better.
    model.memory.peers = !0;
    model
}

fn is_on_host(memory: &Memory, address: u64, len: u64) -> bool {
    let on_host = |address| matches!(memory.kind_at(address), Some(Kind::Pinned | Kind::Managed));
    len > 0 && on_host(address) && on_host(address + len - 1)
}

pub fn load(memory: &Memory, address: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    if is_on_host(memory, address, len) {
        // SAFETY: the range is in memory from `Driver::alloc`.
        unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, bytes.len()) };
    } else {
        memory.read(address, &mut bytes);
    }
    bytes
}

pub fn store(memory: &mut Memory, address: u64, bytes: &[u8]) {
    if is_on_host(memory, address, bytes.len() as u64) {
        // SAFETY: the range is in memory from `Driver::alloc`.
        unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    } else {
        memory.write(address, bytes);
    }
}

fn host_layout(len: u64) -> Result<Layout> {
    let layout = Layout::from_size_align(len as usize, 64 << 10);
    layout.ok().filter(|_| len > 0).ok_or(Failure::INVALID_VALUE)
}

impl Driver {
    fn alloc(&mut self, kind: Kind, len: u64, stream_ordered: bool) -> Result<u64> {
        let context = self.current()?;
        if len > CAPACITY {
            return Err(crate::model::Code::OutOfMemory.into());
        }
        let host = (kind != Kind::Device).then(|| host_layout(len)).transpose()?;
        // SAFETY: the layout is not empty.
        let at = host.map(|layout| unsafe { std::alloc::alloc(layout) } as u64);
        assert_ne!(at, Some(0), "the host has no {len} bytes");
        let address = self.model.memory.alloc(kind, len, at)?;
        self.allocations
            .0
            .insert(address, Allocation { len, kind, context, stream_ordered, in_graph: false });
        Ok(address)
    }

    fn alloc_now(&mut self, kind: Kind, len: u64) -> Result<u64> {
        self.forbid_beside_captures()?;
        self.alloc(kind, len, false)
    }

    fn free_now(&mut self, address: u64, pinned: bool) -> Result {
        self.current()?;
        self.forbid_beside_captures()?;
        if (self.model.memory.kind_at(address) == Some(Kind::Pinned)) != pinned {
            return self.violate(Failure::INVALID_VALUE, "the memory is of another kind");
        }
        let is_plain = self.allocations.0.get(&address).is_some_and(|it| !it.stream_ordered);
        if is_plain && self.is_lenient {
            self.model.wait_beside_captures();
        }
        self.model.free(address)?;
        if let Some(freed) = self.allocations.0.remove(&address).filter(|a| a.kind != Kind::Device)
        {
            // SAFETY: `alloc` took it with this layout.
            unsafe { std::alloc::dealloc(address as *mut u8, host_layout(freed.len)?) };
        }
        Ok(())
    }

    fn alloc_async(&mut self, len: u64, stream: usize) -> Result<u64> {
        let new = if len == 0 { 0 } else { self.alloc(Kind::Device, len, true)? };
        let on = self.on(stream)?;
        let in_graph = self.capture_of(on)?.is_some();
        self.allocations.0.entry(new).and_modify(|it| it.in_graph = in_graph);
        self.launch(stream, &[Touch::write(new, len)], |_| {}).map(|()| new)
    }

    fn free_async(&mut self, address: u64, stream: usize) -> Result {
        match self.allocations.0.get(&address) {
            Some(Allocation { in_graph: true, .. }) => Ok(()),
            Some(&Allocation { len, kind: Kind::Device, .. }) => {
                self.launch(stream, &[Touch::write(address, len)], |_| {})?;
                self.allocations.0.remove(&address);
                Ok(self.model.with_memory(|memory| memory.free(address)).map(drop)?)
            }
            _ if address == 0 => Ok(()),
            _ => self.violate(Failure::INVALID_VALUE, "the address is not that of device memory"),
        }
    }

    /// For a reset, which stream-ordered allocations survive.
    pub fn free_all_of(&mut self, context: usize) -> Result {
        let is_lost = |it: &Allocation| {
            it.context == context && it.kind == Kind::Device && !it.stream_ordered
        };
        let lost =
            self.allocations.0.iter().filter(|(_, it)| is_lost(it)).map(|(&address, _)| address);
        for address in Vec::from_iter(lost) {
            self.allocations.0.remove(&address);
            self.model.free(address)?;
        }
        Ok(())
    }

    /// A kernel may use another context's allocation only as its peer.
    pub fn check_peers(&mut self, stream: usize, address: u64) -> Result {
        let user = self.context_of(stream)?;
        match self.allocations.0.range(..=address).next_back() {
            Some((start, &Allocation { len, kind: Kind::Device, context, .. }))
                if address < start + len
                    && context != user
                    && !self.contexts.peers.contains(&(user, context)) =>
            {
                self.violate(Failure::INVALID_VALUE, "the memory is another context's")
            }
            _ => Ok(()),
        }
    }

    /// Queues work. Like the model, it applies `effect` at once, or at each launch of a graph.
    pub fn launch(
        &mut self,
        stream: usize,
        touches: &[Touch],
        effect: impl Fn(&mut Memory) + Send + Sync + 'static,
    ) -> Result {
        let on = self.queue_on(stream)?;
        self.model.launch(on, touches, Some(Arc::new(effect)))?;
        self.note_node(on)
    }

    pub fn fill(&mut self, stream: usize, address: u64, len: u64, byte: u8) -> Result {
        let fill = move |memory: &mut Memory| store(memory, address, &vec![byte; len as usize]);
        self.launch(stream, &[Touch::write(address, len)], fill)
    }

    /// Pageable memory is read during the call, and a copy to it has finished on return.
    ///
    /// # Safety
    /// An address that is not the driver's must point to `len` bytes of the host.
    pub unsafe fn copy(&mut self, stream: usize, to: u64, from: u64, len: u64) -> Result {
        let is_pageable =
            [to, from].map(|it| it < 1 << 47 && self.model.memory.kind_at(it).is_none());
        let touches = [Touch::write(to, len), Touch::read(from, len)];
        if len == 0 {
            self.queue_on(stream).map(drop)
        } else if is_pageable[1] {
            self.touch_pageable(touches[1]);
            // SAFETY: the caller's promise.
            let bytes =
                unsafe { std::slice::from_raw_parts(from as *const u8, len as usize) }.to_vec();
            self.launch(stream, &touches[..1], move |memory| store(memory, to, &bytes))
        } else if is_pageable[0] {
            self.launch(stream, &touches[1..], |_| {})?;
            let on = self.on(stream)?;
            self.model.synchronize_stream(on)?;
            self.touch_pageable(touches[0]);
            let bytes = load(&self.model.memory, from, len);
            // SAFETY: the caller's promise.
            unsafe { (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
            Ok(())
        } else {
            self.launch(stream, &touches, move |memory| store(memory, to, &load(memory, from, len)))
        }
    }
}

macro_rules! export_copies {
    ($($name:ident)*) => {
        export! {$(
            $name(to: u64, from: u64, len: u64, stream: usize) |cu| {
                // SAFETY: the contract.
                unsafe { cu.copy(stream, to, from, len) }?
            };
        )*}
    };
}

export_copies!(cuMemcpyAsync cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2);

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
pub struct PageProperties {
    _kind: u32,
    handle_types: u32,
    location_kind: u32,
    _location_id: i32,
}

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
const HOST_NUMA: u32 = 3;

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location_kind: u32,
    device: i32,
    flags: u32,
}

export! {
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) |cu| {
        cu.current()?;
        free.set(CAPACITY - cu.model.memory.used);
        total.set(CAPACITY);
    };
    cuMemAlloc_v2(address: Out<u64>, len: u64) |cu| address.set(cu.alloc_now(Kind::Device, len)?);
    cuMemAllocManaged(address: Out<u64>, len: u64, _flags: u32) |cu| {
        address.set(cu.alloc_now(Kind::Managed, len)?);
    };
    cuMemHostAlloc(address: Out<u64>, len: u64, _flags: u32) |cu| {
        address.set(cu.alloc_now(Kind::Pinned, len)?);
    };
    cuMemAllocPitch_v2(address: Out<u64>, pitch: Out<u64>, width: u64, height: u64, _element: u32) |cu| {
        pitch.set(width.next_multiple_of(512));
        address.set(cu.alloc_now(Kind::Device, width.next_multiple_of(512) * height)?);
    };
    // An array's handle is the address of its memory, and its elements have one byte.
    cuArrayCreate_v2(array: Out<u64>, shape: &[u64; 2]) |cu| array.set(cu.alloc_now(Kind::Device, shape[0] * shape[1])?);
    cuArrayDestroy(array: u64) |cu| cu.free_now(array, false)?;
    cuMemFree_v2(address: u64) |cu| cu.free_now(address, false)?;
    cuMemFreeHost(address: u64) |cu| cu.free_now(address, true)?;

    // Each counts as a write on its stream. Addresses are never used twice.
    cuMemAllocAsync(address: Out<u64>, len: u64, stream: usize) |cu| address.set(cu.alloc_async(len, stream)?);
    cuMemAllocAsync_ptsz(address: Out<u64>, len: u64, stream: usize) |cu| {
        address.set(cu.alloc_async(len, if stream == 0 { PER_THREAD } else { stream })?);
    };
    cuMemAllocFromPoolAsync(address: Out<u64>, len: u64, _pool: usize, stream: usize) |cu| {
        address.set(cu.alloc_async(len, stream)?);
    };
    cuMemFreeAsync(address: u64, stream: usize) |cu| cu.free_async(address, stream)?;
    cuMemFreeAsync_ptsz(address: u64, stream: usize) |cu| {
        cu.free_async(address, if stream == 0 { PER_THREAD } else { stream })?;
    };

    cuMemGetAllocationGranularity(bytes: Out<u64>, _properties: usize, _option: u32) |_| {
        bytes.set(GRANULARITY);
    };
    cuMemAddressReserve(address: Out<u64>, len: u64, _align: u64, _hint: u64, _flags: u64) |cu| {
        address.set(cu.model.memory.reserve(len)?);
    };
    cuMemAddressFree(address: u64, len: u64) |cu| {
        cu.model.with_memory(|memory| memory.unreserve(address, len))?
    };
    cuMemCreate(page: Out<u64>, len: u64, properties: Option<&PageProperties>, _flags: u64) |cu| {
        let is_exportable = properties.is_some_and(|it| it.handle_types == FILE_DESCRIPTOR);
        page.set(match properties.is_some_and(|it| it.location_kind == HOST_NUMA) {
            true => cu.model.memory.create_on_host(len)?,
            false => cu.model.memory.create(len, is_exportable)?,
        });
    };
    cuMemRelease(page: u64) |cu| cu.model.with_memory(|memory| memory.release(page))?;
    cuMemMap(address: u64, len: u64, _offset: u64, page: u64, _flags: u64) |cu| {
        cu.model.with_memory(|memory| memory.map(address, len, page))?
    };
    cuMemUnmap(address: u64, len: u64) |cu| cu.model.unmap(address, len)?;
    cuMemSetAccess(address: u64, len: u64, access: &Access, count: usize) |cu| {
        if (access.location_kind, access.flags, count) != (1, 3, 1) {
            return cu.violate(Failure::INVALID_VALUE, "it is not one device's right to write");
        }
        cu.model.with_memory(|memory| memory.set_access(address, len, access.device as usize))?;
    };

    cuMemsetD8Async(address: u64, byte: u8, len: u64, stream: usize) |cu| {
        cu.fill(stream, address, len, byte)?
    };
    cuMemcpyPeerAsync(to: u64, _here: usize, from: u64, _there: usize, len: u64, stream: usize) |cu| {
        // SAFETY: the contract.
        unsafe { cu.copy(stream, to, from, len) }?
    };
    cuMemPrefetchAsync(address: u64, len: u64, _device: i32, stream: usize) |cu| {
        if len == 0 || cu.model.memory.kind_at(address) != Some(Kind::Managed) {
            return cu.violate(Failure::INVALID_VALUE, "the range is not managed memory");
        }
        cu.launch(stream, &[], |_| {})?;
    };
}
