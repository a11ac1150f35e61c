//! The debug settings: guards, pass-through, holders and recording.

use std::fs::File;
use std::io::Read;
use std::process::Command;

use cuslab::trace::read::Trace;
use cuslab::{Error, Pool};

use crate::child::scratch;
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [
        guards_find_an_underrun_and_poison_freed_memory,
        guards_watch_pinned_and_managed_memory_quietly,
        pass_through_gives_each_request_its_own_allocation,
        holders_are_listed_by_call_site_and_label,
        a_recording_has_the_pools_counts,
        a_recording_keeps_call_sites_labels_and_failures,
        a_recording_that_fails_does_not_stop_allocation,
    ],
    stand_in: [pass_through_lets_a_checker_see_an_overrun],
}

fn guards_find_an_underrun_and_poison_freed_memory(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().guards(true).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let buffer = gpu.alloc_zeros::<u8>(KIB)?;
    let place = address(&buffer);
    rig.fill_raw(&stream, place - 2, 2, 0)?;
    drop(buffer);
    let text = pool.check().unwrap_err().to_string();
    assert!(text.contains("2 bytes written before a block of 1024 bytes"), "{text}");
    rig.check_raw(&stream, place, KIB, 0xff)?;
    rig.verify()
}

fn guards_watch_pinned_and_managed_memory_quietly(rig: &Rig) -> Outcome {
    let ([stream], settings) = (rig.streams(), Pool::builder().guards(true));
    let (pinned, managed) =
        (settings.clone().build_pinned(&rig.ctx)?, settings.build_managed(&rig.ctx)?);
    for byte in 1..4 {
        let mut buffer = managed.alloc_zeros::<u8>(&stream, 1000)?;
        pinned.upload(&stream, &[byte; 1000], &mut buffer)?;
        rig.host_check(buffer.elements()?, byte);
    }
    Ok(())
}

fn pass_through_gives_each_request_its_own_allocation(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().pass_through(true).build(&rig.ctx)?);
    for len in [1, 1000, 1000, 3 * MIB] {
        rig.check(&stream, &pool.on(&stream).alloc_zeros::<u8>(len)?, 0)?;
    }
    stream.synchronize()?;
    pool.trim()?;
    let stats = pool.stats();
    assert_eq!((stats.driver_allocations, stats.driver_frees, stats.held_bytes), (4, 4, 0));
    Ok(())
}

fn pass_through_lets_a_checker_see_an_overrun(rig: &Rig) -> Outcome {
    let stream = rig.ctx.default_stream();
    for pass_through in [false, true] {
        let pool = Pool::builder().pass_through(pass_through).build(&rig.ctx)?;
        let buffer = uninit(&pool.on(&stream), 1000)?;
        rig.fill_raw(&stream, address(&buffer), 1001, 1)?;
        assert_eq!(hooks::take_violations().contains("is not in memory"), pass_through);
    }
    Ok(())
}

fn holders_are_listed_by_call_site_and_label(rig: &Rig) -> Outcome {
    let pool = Pool::builder().track(true).limit(2 * MIB).build(&rig.ctx)?;
    let gpu = pool.on(&rig.ctx.default_stream());
    let cache = gpu.labeled("kv cache");
    let (_large, large) = ([(); 2].map(|()| cache.alloc_zeros::<u8>(64 * KIB)), line!());
    let (small, uploaded) = (gpu.clone_htod(&[1u8; 100])?, line!());
    let (_clone, cloned) = (small.try_clone()?, line!());

    let holders = pool.holders();
    assert!(holders.iter().all(|holder| holder.site.file() == file!()), "{holders}");
    let rows: Vec<_> =
        holders.iter().map(|h| (h.site.line(), h.label.as_deref(), h.blocks, h.bytes)).collect();
    assert_eq!(
        rows,
        [(large, Some("kv cache"), 2, 128 * KIB), (uploaded, None, 1, 100), (cloned, None, 1, 100)]
    );
    let text = uninit(&gpu, 2 * MIB).unwrap_err().to_string();
    assert!(text.contains("kv cache") && text.contains(&format!("{}:{large}:", file!())), "{text}");
    Ok(())
}

fn a_recording_has_the_pools_counts(rig: &Rig) -> Outcome {
    let (path, [a, b]) = (scratch().join("trace.csv"), rig.streams());
    let pool = Pool::builder().record(&path).limit(64 * MIB).build(&rig.ctx)?;
    let handles = [a, b, rig.ctx.default_stream(), rig.ctx.per_thread_stream()]
        .map(|stream| pool.on(&stream));
    let mut live = Vec::new();
    for step in 0..200 {
        live.push(uninit(&handles[step % 4], step * 7919 % 100 * 20_001)?);
        if step % 5 > 0 {
            live.swap_remove(step * 31 % live.len());
        }
    }
    assert!(uninit(&handles[0], 64 * MIB).is_err());
    // The file is whole while the pool is in use, as it must be after a crash.
    let (trace, stats) = (Trace::from_reader(File::open(&path)?)?, pool.stats());
    assert_eq!((trace.allocations, trace.streams.len()), (stats.allocations, 4));
    assert_eq!(trace.peak_live_bytes, stats.peak_live_bytes as u64);

    let replayed = Pool::new(&rig.ctx)?;
    let (gpu, mut slots) = (replayed.on(&rig.ctx.default_stream()), Vec::new());
    slots.resize_with(trace.slots, || None);
    for op in &trace.ops {
        slots[op.slot as usize] = (!op.free).then(|| uninit(&gpu, op.size as usize)).transpose()?;
    }
    let again = replayed.stats();
    assert_eq!(
        (again.allocations, again.peak_live_bytes),
        (stats.allocations, stats.peak_live_bytes)
    );
    Ok(pool.check()?)
}

fn a_recording_keeps_call_sites_labels_and_failures(rig: &Rig) -> Outcome {
    let path = scratch().join("labels.csv");
    let pool = Pool::builder().record(&path).limit(8 * MIB).build(&rig.ctx)?;
    let gpu = pool.on(&rig.ctx.default_stream());
    let labels = ["kv cache", "a,\"b\";c", "=1+1", "'x", "\"quoted\"", "two\nlines", "größe"];
    let (_kept, line) = (labels.map(|label| gpu.labeled(label).alloc_zeros::<u8>(10)), line!());
    let error = gpu.labeled("too large").alloc_zeros::<u8>(9 * MIB).unwrap_err();

    let text = std::fs::read_to_string(&path)?;
    assert_eq!(text.lines().count(), labels.len() + 2);
    assert!(text.contains(",\"'=1+1\",") && text.contains(",allocate failure,0x0,"), "{text}");
    let trace = Trace::from_reader(text.as_bytes())?;
    let origins = &trace.origins;
    for (index, label) in labels.iter().enumerate() {
        let origin = origins.get(trace.origin(index));
        assert_eq!(origins.text(origin.label), label.replace('\n', "\\n"));
        assert_eq!((origins.text(origin.frames[0].file), origin.frames[0].line), (file!(), line));
    }
    let [failure] = trace.failures[..] else { panic!("{:?}", trace.failures) };
    assert_eq!((failure.position, failure.size), (labels.len(), 9 * MIB as u64));
    assert_eq!(origins.text(origins.get(failure.origin).label), "too large");
    assert_eq!(failure.room, Some(8 * MIB as u64));
    assert_eq!(origins.text(failure.error), error.to_string());
    Ok(())
}

/// A pipe that loses its reader takes the header and refuses a later row, as a disk that fills does.
fn a_recording_that_fails_does_not_stop_allocation(rig: &Rig) -> Outcome {
    let unwritable = Pool::builder().record(scratch().join("no folder/trace.csv")).build(&rig.ctx);
    assert!(matches!(unwritable, Err(Error::Recording(_))));

    let path = scratch().join("pipe");
    assert!(Command::new("mkfifo").arg(&path).status()?.success());
    let mut reader = File::options().read(true).write(true).open(&path)?;
    let pool = Pool::builder().record(&path).build(&rig.ctx)?;
    reader.read_exact(&mut [0; 6])?;
    drop(reader);
    let gpu = pool.on(&rig.ctx.default_stream());
    for _ in 0..3 {
        rig.check(gpu.stream(), &gpu.alloc_zeros::<u8>(KIB)?, 0)?;
    }
    assert!(matches!(pool.check(), Err(Error::Recording(_))));
    Ok(pool.check()?)
}
