//! Every way to cut a buffer, a managed buffer and a view.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuslab::{ManagedPool, Pool};

use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [
        everything_writable_can_be_cut_into_views,
        a_view_can_be_cut_again,
    ],
    stand_in: [],
}

const DIGITS: [u32; 4] = [1, 2, 3, 4];

fn panics<T>(body: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(body)).is_err()
}

/// Cuts something that holds `DIGITS` in each way that only reads.
macro_rules! check_shared_views {
    ($whole:ident) => {
        assert_eq!(($whole.len(), $whole.num_bytes(), $whole.is_empty()), (4, 16, false));
        $whole.record_stream($whole.stream())?;
        assert_eq!(contents(&$whole.slice(1..3))?, [2, 3]);
        assert_eq!(contents(&$whole.try_slice(..=1).unwrap())?, [1, 2]);
        for (front, back) in [$whole.split_at(1), $whole.try_split_at(1).unwrap()] {
            assert_eq!((contents(&front)?, contents(&back)?), (vec![1], vec![2, 3, 4]));
        }
        assert!($whole.slice(4..).is_empty());
        assert!($whole.try_slice(..5).is_none() && $whole.try_split_at(5).is_none());
        assert!(panics(|| $whole.slice(..5).len()) && panics(|| $whole.split_at(5).0.len()));
        // SAFETY: any bytes are valid and aligned for `u8`.
        let (all, too_many) = unsafe { ($whole.transmute::<u8>(16), $whole.transmute::<u8>(17)) };
        assert_eq!((all.map(|bytes| bytes.len()), too_many.is_none()), (Some(16), true));
    };
}

/// Cuts something that holds `DIGITS` in every way, and writes through the parts.
macro_rules! check_all_views {
    ($whole:ident) => {
        check_shared_views!($whole);
        assert_eq!(contents(&$whole.as_view())?, DIGITS);
        let stream = $whole.stream().clone();
        stream.memcpy_htod(&[5], &mut $whole.slice_mut(1..))?;
        stream.memcpy_htod(&[6], &mut $whole.try_slice_mut(2..3).unwrap())?;
        stream.memcpy_htod(&[7], &mut $whole.split_at_mut(3).1)?;
        stream.memcpy_htod(&[8], &mut $whole.try_split_at_mut(3).unwrap().0)?;
        assert_eq!(contents(&$whole)?, [8, 5, 6, 7]);
        assert!($whole.try_slice_mut(..5).is_none() && $whole.try_split_at_mut(5).is_none());
        assert!(panics(|| $whole.slice_mut(..5).len()));
        assert!(panics(|| $whole.split_at_mut(5).0.len()));
        // SAFETY: any bytes are valid for both `u8` and `u32`.
        unsafe {
            assert!($whole.transmute_mut::<u8>(17).is_none());
            stream.memset_zeros(&mut $whole.transmute_mut::<u8>(8).unwrap())?;
        }
        assert_eq!(contents(&$whole)?, [0, 0, 6, 7]);
        stream.memset_zeros(&mut $whole.as_view_mut())?;
        assert_eq!(contents(&$whole)?, [0; 4]);
    };
}

fn everything_writable_can_be_cut_into_views(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let stream = context.new_stream()?;
    let gpu = Pool::new(context)?.on(&stream);
    let mut buffer = gpu.clone_htod(&DIGITS)?;
    check_all_views!(buffer);
    let mut managed = ManagedPool::new(context)?.clone_from_slice(&stream, &DIGITS)?;
    check_all_views!(managed);
    let mut longer = gpu.clone_htod(&[9u32, 1, 2, 3, 4, 9])?;
    let mut view = longer.slice_mut(1..5);
    check_all_views!(view);
    assert_eq!(contents(&longer)?, [9, 0, 0, 0, 0, 9]);
    Ok(())
}

fn a_view_can_be_cut_again(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let gpu = Pool::new(context)?.on(&context.default_stream());
    let longer = gpu.clone_htod(&[9u32, 1, 2, 3, 4, 9])?;
    let view = longer.slice(1..5).clone();
    check_shared_views!(view);
    Ok(())
}
