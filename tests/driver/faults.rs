//! A driver that is missing, old, limited or failing, and a context that ends.

use cudarc::driver::sys::CUdevice_attribute;
use cuslab::{Backing, Error, Pool};

use crate::c_abi::{NULL, cuslab_malloc, last_error};
use crate::child::{self, Driver};
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [a_buffer_may_be_the_last_owner_of_its_context],
    stand_in: [
        an_old_driver_is_an_error,
        a_device_that_cannot_map_pages_gets_slabs,
        any_call_may_fail,
    ],
}

#[test]
fn no_driver_is_an_error() {
    child::run(concat!(module_path!(), "::no_driver_is_an_error"), Driver::Missing, || {
        for error in [Pool::open(0).unwrap_err(), cuslab::global(0).unwrap_err()] {
            assert!(
                matches!(&error, Error::Unsupported(text) if text.contains("no CUDA driver")),
                "{error}"
            );
        }
        // SAFETY: the null stream is always alive.
        assert_eq!(unsafe { cuslab_malloc(1, 0, NULL) }, 0);
        assert!(last_error().contains("no CUDA driver"));
    });
}

fn a_buffer_may_be_the_last_owner_of_its_context(rig: &Rig) -> Outcome {
    for current in [None, Some(&rig.ctx)] {
        let context = second_context()?;
        let buffer = Pool::new(&context)?.on(&context.new_stream()?).alloc_zeros::<u8>(KIB)?;
        drop(context);
        current.map(|context| context.bind_to_thread()).transpose()?;
        drop(buffer);
        assert_eq!(current_context(), current.map_or(0, |context| context.cu_ctx() as usize));
    }
    Ok(())
}

fn an_old_driver_is_an_error(rig: &Rig) -> Outcome {
    hooks::set_version(11080);
    let text = Pool::new(&rig.ctx).unwrap_err().to_string();
    assert!(text.contains("12.0") && text.contains("11.8"), "{text}");
    Ok(())
}

fn a_device_that_cannot_map_pages_gets_slabs(rig: &Rig) -> Outcome {
    hooks::lack(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED);
    assert!(Pool::builder().backing(Backing::Mapped).build(&rig.ctx).is_err());
    let (pool, calls) = hooks::calls_in(|| Pool::builder().reserve(MIB).build(&rig.ctx));
    assert!(calls.contains_key("cuMemAlloc_v2") && !calls.contains_key("cuMemCreate"), "{calls:?}");
    Ok(pool.map(drop)?)
}

/// Fails each call of a scenario in turn, once and for good. The blocks that it had are then
/// overwritten, which is a violation unless they have waited for its work.
fn any_call_may_fail(rig: &Rig) -> Outcome {
    // What a failed call was to destroy stays.
    expect_leaks();
    let [a, b] = rig.streams();
    for (ordered, for_good) in [(true, false), (true, true), (false, false), (false, true)] {
        if !ordered {
            rig.order_by_hand();
        }
        for number in 0.. {
            let settings = Pool::builder().limit(4 * KIB);
            let (pool, pinned) =
                (settings.clone().build(&rig.ctx)?, settings.build_pinned(&rig.ctx)?);
            let scenario = || -> Outcome {
                let mut buffer = uninit(&pool.on(&a), 4 * KIB)?;
                let mut host = pinned.alloc_zeros::<u8>(4 * KIB)?;
                // A buffer cannot see that cudarc has failed to record its event.
                if ordered {
                    buffer.record_stream(&b)?;
                }
                host.copy_to_device(&b, &mut buffer)?;
                host.as_mut_slice()?;
                host.copy_from_device(&a, &buffer)?;
                drop((host, buffer));
                let mut next = uninit(&pool.on(&b), 4 * KIB)?;
                if ordered {
                    next.record_stream(&a)?;
                }
                a.memset_zeros(&mut next)?;
                drop(next);
                Ok(rig.ctx.check_err()?)
            };
            hooks::fail(c"cu", number, for_good);
            let outcome = scenario();
            let pending = hooks::heal();
            let _ = rig.ctx.check_err();

            rig.fill(&b, &mut uninit(&pool.on(&b), 4 * KIB)?, 1)?;
            rig.host_fill(pinned.alloc_zeros::<u8>(4 * KIB)?.as_mut_slice()?, 1);
            rig.verify()?;
            let violations = hooks::take_violations();
            assert_eq!(
                violations, "",
                "call {number}, ordered {ordered}, for good {for_good}: {outcome:?}"
            );
            if pending && outcome.is_ok() {
                assert!(number > 30, "the scenario has only {number} calls");
                break;
            }
        }
    }
    Ok(())
}
