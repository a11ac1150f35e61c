//! The kernels of `tests/driver/kernels.ptx`. Any module has them, and no others.

use std::ffi::{CStr, c_char};

use crate::memory::{load, store};
use crate::model::Touch;
use crate::{Driver, Failure, Out, Result};

/// Each kernel's name and number of parameters, which all have 64 bits. Its handle is its place
/// here, counted from 1.
const KERNELS: [(&CStr, usize); 4] = [(c"fill", 3), (c"check", 4), (c"copy", 3), (c"stall", 1)];

impl Driver {
    fn run(&mut self, stream: usize, name: &CStr, arguments: &[u64]) -> Result {
        self.check_peers(stream, arguments[0])?;
        match (name.to_bytes(), arguments) {
            (b"fill", &[address, len, byte]) => self.fill(stream, address, len, byte as u8),
            // Any number of kernels may set the flag at once, so that is no access to be ordered.
            (b"check", &[address, len, byte, flag]) => {
                self.launch(stream, &[Touch::read(address, len)], move |memory| {
                    if load(memory, address, len) != vec![byte as u8; len as usize] {
                        store(memory, flag, &[1]);
                    }
                })
            }
            (b"copy", &[to, from, len]) => {
                self.check_peers(stream, from)?;
                let touches = [Touch::write(to, len), Touch::read(from, len)];
                self.launch(stream, &touches, move |memory| {
                    store(memory, to, &load(memory, from, len))
                })
            }
            // All work stalls until somebody waits for it.
            _ => self.launch(stream, &[], |_| {}),
        }
    }
}

export! {
    cuModuleLoadData(module: Out<usize>, _image: usize) |cu| module.set(cu.current()?);
    cuModuleUnload(module: usize) |cu| cu.live_context(module)?;
    cuModuleGetFunction(function: Out<usize>, _module: usize, name: *const c_char) |_| {
        // SAFETY: the contract makes it a C string.
        let name = unsafe { CStr::from_ptr(name) };
        function.set(1 + KERNELS.iter().position(|kernel| kernel.0 == name).ok_or(Failure::NOT_FOUND)?);
    };
    cuLaunchKernel(
        function: usize, _grid_x: u32, _grid_y: u32, _grid_z: u32, _block_x: u32, _block_y: u32, _block_z: u32,
        _shared: u32, stream: usize, parameters: *const &u64, _extra: usize
    ) |cu| {
        let (name, count) = KERNELS[function - 1];
        // SAFETY: the contract gives a pointer to each of the kernel's parameters.
        let arguments: Vec<u64> = (0..count).map(|at| unsafe { **parameters.add(at) }).collect();
        cu.run(stream, name, &arguments)?;
    };
    cuLaunchHostFunc(stream: usize, function: unsafe extern "C" fn(usize), data: usize) |cu| {
        // SAFETY: the contract.
        cu.launch(stream, &[], move |_| unsafe { function(data) })?
    };
}
