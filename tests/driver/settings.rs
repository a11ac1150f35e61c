//! The keys and values of the `CUSLAB` variable, which `Builder` also parses, and their effects.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use cuslab::{Backing, Builder, Pool, Strategy, StreamPool};

use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [every_key_and_value_gives_a_pool_that_works, every_spelling_of_a_switch_has_its_value, an_alignment_holds_for_every_block, a_slack_never_fails_a_request, bad_settings_from_methods_are_refused],
}

const SWITCHES: [&str; 5] = ["large-pages", "fence-every-free", "track", "guards", "pass-through"];

const ON: [&str; 5] = ["on", "true", "1", "ON", "True"];

const OFF: [&str; 5] = ["off", "false", "0", "OFF", "False"];

fn build(context: &Arc<CudaContext>, settings: &str) -> Outcome<(Pool, StreamPool)> {
    let pool = settings.parse::<Builder>()?.build(context)?;
    Ok((pool.clone(), pool.on(&context.default_stream())))
}

/// A pool whose setting was given as text, and one whose setting was given by its method.
fn both_ways(
    context: &Arc<CudaContext>,
    text: &str,
    method: Builder,
) -> Outcome<[(Pool, StreamPool); 2]> {
    let pool = method.build(context)?;
    Ok([build(context, text)?, (pool.clone(), pool.on(&context.default_stream()))])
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

fn every_key_and_value_gives_a_pool_that_works(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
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

fn every_spelling_of_a_switch_has_its_value(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    for (spellings, holders) in [(ON, 1), (OFF, 0)] {
        for value in spellings {
            let (pool, gpu) = build(context, &format!("track={value}"))?;
            let _kept = gpu.alloc_zeros::<u8>(1)?;
            assert_eq!(pool.holders().len(), holders, "{value}");
        }
    }
    Ok(())
}

fn an_alignment_holds_for_every_block(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    for (_, gpu) in both_ways(context, "alignment=8KiB", Pool::builder().alignment(8 * KIB))? {
        let blocks = [1, 300, 5000, 1].map(|len| gpu.alloc_zeros::<u8>(len).unwrap());
        assert!(blocks.iter().all(|block| address(block).is_multiple_of(8 << 10)));
    }
    Ok(())
}

fn a_slack_never_fails_a_request(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let method = Pool::builder().slack(0.0).fence_every_free(true);
    for (pool, gpu) in both_ways(context, "slack=0,fence-every-free=on", method)? {
        // SAFETY: no element is read.
        let _kept = [1, 100, 200].map(|mib| unsafe { gpu.alloc::<u8>(mib * MIB) }.unwrap());
        assert_eq!(pool.stats().live_bytes, 301 * MIB);
    }
    Ok(())
}

fn bad_settings_from_methods_are_refused(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    assert_invalid(Builder::default().alignment(300).build(context));
    assert_invalid(Builder::default().slack(-1.0).build(context));
    assert_invalid(Builder::default().reserve(4 * MIB).limit(2 * MIB).build(context));
    Ok(())
}
