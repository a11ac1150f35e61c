//! What errors hold, and what they convert to.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use cuslab::{Error, Pool, Shortage};

use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [
        a_reached_limit_is_described_and_the_pool_still_works,
        pinned_and_managed_pools_keep_to_a_limit,
    ],
    stand_in: [],
}

/// Formatting a `DriverError` calls the driver, so this test compares only the codes.
#[test]
fn errors_convert_to_and_from_those_of_cudarc() {
    let code = CUresult::CUDA_ERROR_LAUNCH_FAILED;
    let error = Error::from(DriverError(code));
    assert!(matches!(error, Error::Driver { call: "cudarc", code: kept, .. } if kept == code));
    assert_eq!(DriverError::from(error).0, code);

    type Variant = fn(String) -> Error;
    let with_text: [(Variant, CUresult); 4] = [
        (Error::InvalidArgument, CUresult::CUDA_ERROR_INVALID_VALUE),
        (Error::Unsupported, CUresult::CUDA_ERROR_NOT_SUPPORTED),
        (Error::Overrun, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS),
        (Error::Recording, CUresult::CUDA_ERROR_OPERATING_SYSTEM),
    ];
    for (variant, code) in with_text {
        let error = variant("the reason".into());
        assert_mentions(&error, &["the reason"]);
        assert_eq!(format!("{error:?}"), error.to_string());
        assert_eq!(DriverError::from(error).0, code);
    }
}

fn a_reached_limit_is_described_and_the_pool_still_works(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let pool = Pool::builder().limit(4 * MIB).track(true).build(context)?;
    let gpu = pool.on(&context.default_stream()).labeled("weights");
    let kept = gpu.alloc_zeros::<u8>(2 * MIB)?;
    let error = gpu.alloc_zeros::<u8>(4 * MIB).unwrap_err();
    assert_mentions(&error, &["out of memory", "limit", "weights"]);
    assert_eq!(DriverError::from(error.clone()).0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);

    let details = out_of_memory::<()>(Err(error));
    assert_eq!((details.cause, details.limit), (Shortage::Limit, Some(4 * MIB)));
    assert_eq!((details.requested_bytes, details.live_bytes), (4 * MIB, 2 * MIB));
    assert!(
        details.live_bytes + details.pending_bytes + details.cached_bytes <= details.held_bytes
    );
    assert!(details.held_bytes <= 4 * MIB && details.largest_free_block < 4 * MIB);
    assert_eq!(details.holders[0].bytes, 2 * MIB);
    assert_mentions(details, &["requested", "live", "pending", "cached", "held"]);

    drop(kept);
    assert_eq!(gpu.alloc_zeros::<u8>(4 * MIB)?.len(), 4 * MIB);
    Ok(())
}

fn pinned_and_managed_pools_keep_to_a_limit(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let (settings, stream) = (Pool::builder().limit(2 * MIB), context.default_stream());
    let pinned = settings.clone().build_pinned(context)?.alloc_zeros::<u8>(4 * MIB);
    let managed = settings.build_managed(context)?.alloc_zeros::<u8>(&stream, 4 * MIB);
    for details in [out_of_memory(pinned), out_of_memory(managed)] {
        assert_eq!((details.cause, details.limit), (Shortage::Limit, Some(2 * MIB)));
    }
    Ok(())
}
