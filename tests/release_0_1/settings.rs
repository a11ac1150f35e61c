//! The keys and values of the `CUSLAB` variable, which `Builder` also parses, and their effects.

use cudarc::driver::result;
use cuslab::{Backing, Builder, Error, Pool, Strategy, StreamPool};

use crate::support::*;

with_a_driver! {
    every_key_and_value_gives_a_pool_that_works,
    every_spelling_of_a_size_has_its_value,
    every_spelling_of_a_switch_has_its_value,
    a_reserve_is_taken_at_once,
    an_alignment_holds_for_every_block,
    a_slack_never_fails_a_request,
    a_recording_has_a_row_for_each_request,
    guards_find_an_overrun,
    pass_through_asks_the_driver_for_each_block,
    bad_settings_from_methods_are_refused,
}

const SWITCHES: [&str; 4] = ["fence-every-free", "track", "guards", "pass-through"];
const ON: [&str; 5] = ["on", "true", "1", "ON", "True"];
const OFF: [&str; 5] = ["off", "false", "0", "OFF", "False"];

fn build(context: &Context, settings: &str) -> Outcome<(Pool, StreamPool)> {
    let pool = settings.parse::<Builder>()?.build(context)?;
    Ok((pool.clone(), pool.on(&context.default_stream())))
}

#[test]
fn strategies_are_read_and_shown_by_name() {
    let names = [
        ("first-fit", Strategy::FirstFit),
        ("buddy", Strategy::Buddy),
        ("caching", Strategy::Caching),
    ];
    for (name, strategy) in names {
        assert_eq!(strategy.to_string(), name);
        assert_eq!(name.parse::<Strategy>().unwrap(), strategy);
        assert_eq!(name.to_uppercase().parse::<Strategy>().unwrap(), strategy);
    }
    assert_invalid("no-such-strategy".parse::<Strategy>());
    assert_eq!((Strategy::default(), Backing::default()), (Strategy::Caching, Backing::Auto));
}

#[test]
fn a_bad_key_or_value_is_named() {
    let cases = [
        ("no-such-key=1", "no-such-key"),
        ("strategy=no-such-strategy", "no-such-strategy"),
        ("backing=no-such-backing", "no-such-backing"),
        ("limit=3 apples", "3 apples"),
        ("reserve=-1", "-1"),
        ("slack=plenty", "plenty"),
        ("alignment=300", "300"),
        ("track=perhaps", "perhaps"),
        ("record=", "record"),
    ];
    for (settings, named) in cases {
        let parsed = settings.parse::<Builder>();
        assert_invalid(parsed.clone());
        assert_mentions(parsed.unwrap_err(), &[named]);
    }
}

fn every_key_and_value_gives_a_pool_that_works(context: &Context) -> Outcome {
    let plain = [
        "",
        "strategy=first-fit",
        "strategy=buddy",
        "strategy=caching",
        "backing=auto",
        "backing=mapped",
        "backing=slabs",
        "strategy=buddy,reserve=2MiB,limit=8GiB,slack=0.05,alignment=512",
        " Strategy = Buddy , BACKING=Slabs,, fence_every_free=on,pass_through=off,",
    ];
    let switches =
        SWITCHES.iter().flat_map(|key| ON.iter().chain(&OFF).map(move |to| format!("{key}={to}")));
    for settings in plain.map(String::from).into_iter().chain(switches) {
        let (_, gpu) = build(context, &settings)?;
        assert_eq!(contents(&gpu.clone_htod(&[7u32; 4])?)?, [7; 4], "{settings}");
    }
    Ok(())
}

fn every_spelling_of_a_size_has_its_value(context: &Context) -> Outcome {
    let sizes: [(&[&str], usize); 10] = [
        (&["4096", "4096B", "4KiB", "4K", "4k", "4 kib"], 4 << 10),
        (&["512MiB", "512M", "0.5GiB"], 512 << 20),
        (&["8GiB", "8G", "8gib"], 8 << 30),
        (&["1.5 GiB"], 3 << 29),
        (&["1TiB", "1T"], 1 << 40),
        (&["256KB", "256kb"], 256_000),
        (&["512MB"], 512_000_000),
        (&["8GB"], 8_000_000_000),
        (&["1.5 GB"], 1_500_000_000),
        (&["1TB"], 1_000_000_000_000),
    ];
    for (spellings, bytes) in sizes {
        for size in spellings {
            // Mapped pages may round a limit, and slabs do not.
            let (_, gpu) = build(context, &format!("backing=slabs,limit={size}"))?;
            // SAFETY: no element is read.
            let details = out_of_memory(unsafe { gpu.alloc::<u8>(2 << 40) });
            assert_eq!(details.limit, Some(bytes), "{size}");
        }
    }
    Ok(())
}

fn every_spelling_of_a_switch_has_its_value(context: &Context) -> Outcome {
    for (spellings, holders) in [(ON, 1), (OFF, 0)] {
        for value in spellings {
            let (pool, gpu) = build(context, &format!("track={value}"))?;
            let _kept = gpu.alloc_zeros::<u8>(1)?;
            assert_eq!(pool.holders().len(), holders, "{value}");
        }
    }
    Ok(())
}

/// A pool whose setting was given as text, and one whose setting was given by its method.
fn both_ways(context: &Context, text: &str, method: Builder) -> Outcome<[(Pool, StreamPool); 2]> {
    let pool = method.build(context)?;
    Ok([build(context, text)?, (pool.clone(), pool.on(&context.default_stream()))])
}

fn a_reserve_is_taken_at_once(context: &Context) -> Outcome {
    for (pool, gpu) in both_ways(context, "reserve=64MiB", Pool::builder().reserve(64 * MIB))? {
        let before = pool.stats();
        assert!(before.held_bytes >= 64 * MIB);
        let _kept = gpu.alloc_zeros::<u8>(4 * MIB)?;
        assert_eq!(pool.stats().driver_allocations, before.driver_allocations);
    }
    Ok(())
}

fn an_alignment_holds_for_every_block(context: &Context) -> Outcome {
    for (_, gpu) in both_ways(context, "alignment=8KiB", Pool::builder().alignment(8 * KIB))? {
        let blocks = [1, 300, 5000, 1].map(|len| gpu.alloc_zeros::<u8>(len).unwrap());
        assert!(blocks.iter().all(|block| address(block).is_multiple_of(8 << 10)));
    }
    Ok(())
}

fn a_slack_never_fails_a_request(context: &Context) -> Outcome {
    let method = Pool::builder().slack(0.0).fence_every_free(true);
    for (pool, gpu) in both_ways(context, "slack=0,fence-every-free=on", method)? {
        // SAFETY: no element is read.
        let _kept = [1, 100, 200].map(|mib| unsafe { gpu.alloc::<u8>(mib * MIB) }.unwrap());
        assert_eq!(pool.stats().live_bytes, 301 * MIB);
    }
    Ok(())
}

fn a_recording_has_a_row_for_each_request(context: &Context) -> Outcome {
    let folder = Folder::new("recording");
    let paths = ["text.csv", "method.csv"].map(|name| folder.path(name));
    let (text, method) = (format!("record={}", paths[0]), Pool::builder().record(&paths[1]));
    for ((pool, gpu), path) in both_ways(context, &text, method)?.into_iter().zip(&paths) {
        let pointer = format!("{:#x}", address(&gpu.alloc_zeros::<u8>(1234)?));
        pool.check()?;
        let log = std::fs::read_to_string(path)?;
        let rows = Vec::from_iter(log.lines().map(|row| Vec::from_iter(row.split(','))));
        assert_eq!(rows[0][..6], ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]);
        assert_eq!(rows[1][2..5], ["allocate", &pointer, "1234"]);
        assert_eq!(rows[2][2..5], ["free", &pointer, "1234"]);
    }
    let nowhere = Pool::builder().record(folder.path("missing/trace.csv")).build(context);
    assert!(matches!(nowhere, Err(Error::Recording(_))), "{nowhere:?}");
    Ok(())
}

fn guards_find_an_overrun(context: &Context) -> Outcome {
    for (pool, gpu) in both_ways(context, "guards=on", Pool::builder().guards(true))? {
        let buffer = gpu.alloc_zeros::<u8>(500)?;
        // SAFETY: the byte after the buffer is a guard byte, which the pool owns.
        unsafe { result::memset_d8_async(address(&buffer), 1, 501, gpu.stream().cu_stream()) }?;
        drop(buffer);
        assert!(matches!(pool.check(), Err(Error::Overrun(_))));
        pool.check()?;
    }
    Ok(())
}

fn pass_through_asks_the_driver_for_each_block(context: &Context) -> Outcome {
    for (pool, gpu) in both_ways(context, "pass-through=on", Pool::builder().pass_through(true))? {
        let _kept = [1, 2, 3].map(|len| gpu.alloc_zeros::<u8>(len).unwrap());
        assert_eq!(pool.stats().driver_allocations, 3);
    }
    Ok(())
}

fn bad_settings_from_methods_are_refused(context: &Context) -> Outcome {
    assert_invalid(Builder::default().alignment(300).build(context));
    assert_invalid(Builder::default().slack(-1.0).build(context));
    assert_invalid(Builder::default().reserve(4 * MIB).limit(2 * MIB).build(context));
    Ok(())
}
