//! The two debug settings find a kernel's write to the byte behind its buffer.

use std::process::Command;

use cuslab::{Error, Pool};

use crate::rig::{Result, Rig, tool};

/// No multiple of the pool's alignment, so that the byte behind is one that rounding adds.
const LEN: usize = 500;

#[test]
#[ignore = "needs a GPU"]
fn guards_name_a_one_byte_overrun() -> Result {
    let rig = Rig::new()?;
    let pool = Pool::builder().guards(true).build(&rig.context)?;
    let gpu = pool.on(&rig.context.new_stream()?);
    let write = |index| -> Result<_> {
        let (mut buffer, line) = (gpu.alloc_zeros::<u8>(LEN)?, line!());
        // The check must come behind the kernel, however late that runs.
        let _stall = rig.stall(gpu.stream(), std::time::Duration::from_millis(30))?;
        // SAFETY: the byte is the buffer's or its guard's.
        unsafe { rig.poke(&mut buffer, index) }?;
        drop(buffer);
        Ok((pool.check(), format!("{}:{line}:", file!())))
    };

    write(LEN - 1)?.0?;
    let (found, site) = write(LEN)?;
    let Err(Error::Overrun(report)) = found else { panic!("no overrun was found: {found:?}") };
    println!("{report}");
    for part in ["1 byte ", &format!("offset {LEN}"), &site] {
        assert!(report.contains(part), "{part:?} is not in {report:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_sanitizer_finds_the_overrun_in_pass_through_mode() -> Result {
    const NAME: &str = "overruns::the_sanitizer_finds_the_overrun_in_pass_through_mode";
    const UNDER_SANITIZER: &str = "CUSLAB_TEST_UNDER_SANITIZER";
    let rig = Rig::new()?;
    if std::env::var_os(UNDER_SANITIZER).is_some() {
        let pool = Pool::builder().pass_through(true).build(&rig.context)?;
        let mut buffer = pool.on(&rig.context.new_stream()?).alloc_zeros::<u8>(LEN)?;
        for index in [LEN - 1, LEN] {
            // SAFETY: the byte is the buffer's, or padding that the driver gives to nobody.
            unsafe { rig.poke(&mut buffer, index) }?;
            println!("writing byte {index}: {:?}", rig.context.synchronize());
        }
        // The sanitizer has ended the context, and every drop would fail.
        std::process::exit(0);
    }

    let output = Command::new(tool("compute-sanitizer")?)
        .args(["--tool=memcheck", "--show-backtrace=no"])
        .arg(std::env::current_exe()?)
        .args([NAME, "--exact", "--ignored", "--nocapture"])
        .env(UNDER_SANITIZER, "1")
        .output()?;
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{log}");
    assert_eq!(log.matches("Invalid __global__ write of size 1").count(), 1);
    assert!(log.contains(&format!("of size {LEN} bytes")), "the buffer is not named");
    Ok(())
}
