//! The macros that define the replacements inside a program, under the driver's names.

/// Serves a program's device memory from the [global](crate::global) pools, with no other change to the
/// program. That includes cudarc's `CudaSlice`s, candle's tensors and the CUDA runtime's `cudaMalloc`.
///
/// Put it once in a binary crate for Linux. It defines the driver's allocation functions inside the
/// program. It defines `dlsym` too, so that it also serves code that loads the driver at run time. A request
/// that the pools cannot serve exactly as the driver would goes on to the driver, such as one in a capture.
/// A request beyond a pool's `limit` fails whoever would serve it, and the first such failure is explained on standard error.
///
/// ```no_run,standalone_crate
/// cuslab::interpose!();
///
/// fn main() -> cuslab::Result<()> {
///     let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
///     let _x = stream.alloc_zeros::<f32>(1024)?; // an ordinary CudaSlice, served by the pool
///     println!("{}", cuslab::global(0)?.stats());
///     Ok(())
/// }
/// ```
///
/// The macro needs glibc on x86-64 or AArch64, unless cudarc links the driver (its feature
/// `dynamic-linking`, which candle sets). On a target where it could have no effect, it does not compile.
#[macro_export]
macro_rules! interpose {
    () => {
        const _: () = {
            assert!(
                $crate::__interpose::REACHES_CUDARC,
                "cuslab::interpose!() would have no effect on this target, because cudarc loads the \
                 driver with dlopen: turn on cudarc's feature `dynamic-linking`"
            );

            $crate::__with_replacements!($crate::__export_replacements);

            // What `RTLD_NEXT` and `RTLD_DEFAULT` find depends on the return address. So these ask
            // which function is to answer, and jump to it with their own arguments and return address.
            // SAFETY: each restores the stack and the two arguments, as its C calling convention has them.
            #[cfg(all(target_env = "gnu", target_arch = "x86_64"))]
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn dlsym() {
                ::core::arch::naked_asm!(
                    "push rdi", "push rsi", "push rax",
                    "call {choose}",
                    "pop rsi", "pop rsi", "pop rdi",
                    "jmp rax",
                    choose = sym $crate::__interpose::choose_dlsym,
                )
            }

            #[cfg(all(target_env = "gnu", target_arch = "aarch64"))]
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn dlsym() {
                ::core::arch::naked_asm!(
                    "stp x29, x30, [sp, -32]!", "stp x0, x1, [sp, 16]",
                    "bl {choose}", "mov x16, x0",
                    "ldp x0, x1, [sp, 16]", "ldp x29, x30, [sp], 32",
                    "br x16",
                    choose = sym $crate::__interpose::choose_dlsym,
                )
            }
        };
    };
}

/// Defines each replacement under the name of its driver function.
#[doc(hidden)]
#[macro_export]
macro_rules! __export_replacements {
    ($($name:ident($($argument:ident: $type:ty),*) |$driver:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            // SAFETY: the caller keeps the driver function's contract.
            unsafe { $crate::__interpose::replacements::$name($($argument),*) }
        }
    )*};
}
