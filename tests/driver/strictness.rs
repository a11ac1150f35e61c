//! The stand-in notices what the other tests rely on it to notice.

use cudarc::driver::{result, sys};
use cuslab::{PinnedPool, Pool};

use crate::graphs::{begin, end};
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [a_wrong_byte_is_noticed],
    stand_in: [
        unordered_work_is_a_violation,
        host_access_under_a_copy_is_a_violation,
        a_query_beside_a_capture_destroys_it,
        the_null_stream_needs_a_context,
        pool_memory_must_not_reach_the_drivers_free,
        leaks_are_counted,
    ],
}

#[track_caller]
pub fn assert_violation(part: &str) {
    let violations = hooks::take_violations();
    assert!(violations.contains(part), "{violations:?} lacks {part:?}");
}

fn a_wrong_byte_is_noticed(rig: &Rig) -> Outcome {
    let (own, stream) = (Rig::new(rig.ctx.clone())?, rig.ctx.default_stream());
    let mut slice = stream.alloc_zeros::<u8>(20_000)?;
    own.check(&stream, &slice, 0)?;
    own.verify()?;
    own.fill(&stream, &mut slice.slice_mut(19_999..), 1)?;
    own.check(&stream, &slice, 0)?;
    assert!(own.verify().is_err());
    Ok(())
}

fn unordered_work_is_a_violation(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let [a, b] = rig.streams();
    let slice = a.alloc_zeros::<u8>(KIB)?;
    hooks::advance_all();
    rig.check(&b, &slice, 0)?;
    assert_violation("is not ordered after");
    Ok(b.synchronize()?)
}

fn host_access_under_a_copy_is_a_violation(rig: &Rig) -> Outcome {
    let stream = rig.ctx.default_stream();
    let host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    host.copy_to_device(&stream, &mut stream.alloc_zeros::<u8>(KIB)?)?;
    hooks::host_access(host.as_slice()?, true);
    assert_violation("the host");
    Ok(())
}

fn a_query_beside_a_capture_destroys_it(rig: &Rig) -> Outcome {
    let ([stream], event) = (rig.streams(), rig.ctx.new_event(None)?);
    begin(&stream)?;
    // SAFETY: the event is alive.
    let query = || Ok(unsafe { cudarc::driver::result::event::query(event.cu_event()) }?);
    assert!(on_another_thread(query).is_err());
    assert_violation("cuEventQuery");
    assert!(end(&stream).is_err());
    Ok(())
}

fn the_null_stream_needs_a_context(_: &Rig) -> Outcome {
    // SAFETY: the null stream is always alive.
    let query = || Ok(unsafe { sys::cuStreamQuery(std::ptr::null_mut()) }.result()?);
    assert!(on_another_thread(query).is_err());
    assert_violation("no context is current");
    Ok(())
}

fn pool_memory_must_not_reach_the_drivers_free(rig: &Rig) -> Outcome {
    let buffer = uninit(&Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream()), KIB)?;
    // SAFETY: the stand-in refuses, and changes nothing.
    assert!(unsafe { result::free_async(address(&buffer), std::ptr::null_mut()) }.is_err());
    assert_violation("cuMemFreeAsync");
    Ok(())
}

fn leaks_are_counted(rig: &Rig) -> Outcome {
    let pool = Pool::builder().reserve(2 * MIB).build(&rig.ctx)?;
    let ([_stream], _event) = (rig.streams(), rig.ctx.new_event(None)?);
    let alive = hooks::alive();
    assert_eq!([alive["streams"], alive["events"], alive["pages"], alive["contexts"]], [1; 4]);
    drop(pool);
    assert!(!hooks::alive().contains_key("pages"));
    Ok(())
}
