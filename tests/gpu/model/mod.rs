//! The host model's rules agree with the driver. Each rule is one program, which runs on both.

mod sides;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::rig::{Result, Rig, each, ensure};
use sides::{Answer, Driver, NULL, PER_THREAD, Side};

/// A program, which says what it saw. An error is a `CUresult`.
type Rule = fn(&mut dyn Side) -> Answer<String>;

const RULES: [(&str, Rule); 15] = [
    ("a destroyed stream's handle comes back", handle_reuse),
    ("an event that was never recorded", unrecorded_event),
    ("a wait uses the event's state at the call", wait_at_the_call),
    ("null stream behind a blocking one", |s| new_stream(s, true, |s, x| behind(s, NULL, x))),
    ("blocking stream behind the null one", |s| new_stream(s, true, |s, x| behind(s, x, NULL))),
    ("null stream and a non-blocking one", |s| new_stream(s, false, |s, x| behind(s, NULL, x))),
    ("non-blocking stream and the null one", |s| new_stream(s, false, |s, x| behind(s, x, NULL))),
    ("null stream behind the per-thread one", |s| behind(s, NULL, PER_THREAD)),
    ("per-thread stream behind the null one", |s| behind(s, PER_THREAD, NULL)),
    ("null stream behind an ended thread's stream", behind_an_ended_thread),
    ("asking the null stream beside a capture", null_stream_beside_captures),
    ("when a graph's user object is destroyed", user_object),
    ("an event of an ended capture", |s| stale_event(s, false)),
    ("an event of an ended capture, in another capture", stale_event_in_a_capture),
    ("an event of a destroyed graph", |s| stale_event(s, true)),
];

fn new_stream(
    side: &mut dyn Side,
    blocking: bool,
    rule: fn(&mut dyn Side, usize) -> Answer<String>,
) -> Answer<String> {
    let stream = side.create_stream(blocking)?;
    let seen = rule(side, stream);
    side.destroy_stream(stream).and(seen)
}

fn recorded_event(side: &mut dyn Side, stream: usize) -> Answer<usize> {
    let event = side.create_event()?;
    side.record(event, stream).map(|()| event)
}

/// Whether an event on `stream` completes before the stalls end, and whether it does afterwards.
fn progress(side: &mut dyn Side, stream: usize) -> Answer<String> {
    let event = recorded_event(side, stream)?;
    let before = side.completes(event)?;
    side.finish()?;
    Ok(format!("complete during the stall: {before}, after it: {}", side.completes(event)?))
}

fn handle_reuse(side: &mut dyn Side) -> Answer<String> {
    let old = side.create_stream(false)?;
    let id = side.stream_id(old)?;
    side.stall(old)?;
    side.destroy_stream(old)?;
    let new = side.create_stream(false)?;
    let same_id = side.stream_id(new)? == id;
    side.destroy_stream(new)?;
    Ok(format!("same handle: {}, same id: {same_id}", new == old))
}

fn unrecorded_event(side: &mut dyn Side) -> Answer<String> {
    new_stream(side, false, |side, stream| {
        let event = side.create_event()?;
        let calls = (side.completes(event), side.host_wait(event), side.wait(stream, event));
        side.begin_capture(stream)?;
        let in_capture = (side.wait(stream, event), side.end_capture(stream).map(drop));
        Ok(format!(
            "query, synchronise, wait: {calls:?}; wait and end of a capture: {in_capture:?}"
        ))
    })
}

fn wait_at_the_call(side: &mut dyn Side) -> Answer<String> {
    let [busy, idle, early, late] = [(); 4].map(|()| side.create_stream(false));
    let streams @ [busy, idle, early, late] = [busy?, idle?, early?, late?];
    side.stall(busy)?;
    let event = recorded_event(side, idle)?;
    side.wait(early, event)?;
    side.record(event, busy)?;
    side.wait(late, event)?;
    let behind_early = recorded_event(side, early)?;
    let early_goes_on = side.completes(behind_early)?;
    side.record(event, idle)?;
    let seen = format!("waited before: {early_goes_on}; waited after: {}", progress(side, late)?);
    streams.into_iter().try_for_each(|stream| side.destroy_stream(stream)).map(|()| seen)
}

fn behind(side: &mut dyn Side, stream: usize, stalled: usize) -> Answer<String> {
    side.stall(stalled)?;
    progress(side, stream)
}

fn behind_an_ended_thread(side: &mut dyn Side) -> Answer<String> {
    side.stall_a_thread_that_ends()?;
    progress(side, NULL)
}

fn null_stream_beside_captures(side: &mut dyn Side) -> Answer<String> {
    fn ask(side: &mut dyn Side, stream: usize) -> Answer<String> {
        side.begin_capture(stream)?;
        let (null, own) = (side.is_capturing(NULL), side.is_capturing(stream));
        Ok(format!("null {null:?}, itself {own:?}, end {:?}", side.end_capture(stream).map(drop)))
    }
    let (blocking, other) = (new_stream(side, true, ask)?, new_stream(side, false, ask)?);
    Ok(format!(
        "blocking: {blocking}; non-blocking: {other}; per-thread: {}",
        ask(side, PER_THREAD)?
    ))
}

fn user_object(side: &mut dyn Side) -> Answer<String> {
    new_stream(side, false, |side, stream| {
        let destroyed = Arc::new(AtomicBool::new(false));
        side.begin_capture(stream)?;
        side.stall(stream)?;
        let graph = side.end_capture(stream)?;
        side.set_at_graph_end(graph, destroyed.clone())?;
        let executable = side.instantiate(graph)?;
        side.destroy_graph(graph)?;
        let without_graph = side.becomes_set(&destroyed);
        side.launch(executable, stream)?;
        side.destroy_executable(executable)?;
        let while_running = side.becomes_set(&destroyed);
        side.finish()?;
        let at_the_end = side.becomes_set(&destroyed);
        Ok(format!(
            "with only the executable: {without_graph}, with only its launch: {while_running}, \
             after that: {at_the_end}"
        ))
    })
}

/// Returns the event and the graph.
fn captured_event(side: &mut dyn Side, stream: usize) -> Answer<(usize, usize)> {
    side.begin_capture(stream)?;
    side.stall(stream)?;
    Ok((recorded_event(side, stream)?, side.end_capture(stream)?))
}

fn stale_event(side: &mut dyn Side, destroy_graph: bool) -> Answer<String> {
    let stream = side.create_stream(false)?;
    let (event, graph) = captured_event(side, stream)?;
    if destroy_graph {
        side.destroy_graph(graph)?;
    }
    let (query, host_wait) = (side.completes(event), side.host_wait(event));
    let wait = side.wait(stream, event);
    let capturing = side.is_capturing(stream);
    let again = side.record(event, stream).and_then(|()| side.completes(event));
    side.destroy_stream(stream)?;
    Ok(format!(
        "cuEventQuery {query:?}, cuEventSynchronize {host_wait:?}, cuStreamWaitEvent {wait:?}, \
         capturing then {capturing:?}, recorded again {again:?}"
    ))
}

fn stale_event_in_a_capture(side: &mut dyn Side) -> Answer<String> {
    new_stream(side, false, |side, stream| {
        let (event, _) = captured_event(side, stream)?;
        side.begin_capture(stream)?;
        let wait = side.wait(stream, event);
        Ok(format!("cuStreamWaitEvent {wait:?}, end {:?}", side.end_capture(stream).map(drop)))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_model_agrees_with_the_driver() -> Result {
    let rig = Rig::new()?;
    let mut driver = Driver::new(&rig);
    let mut rules = RULES.iter().map(|(_, rule)| rule);
    each(RULES.map(|(name, _)| name), |name| {
        let rule = rules.next().expect("each name has its rule");
        let (model, real) = (rule(&mut cuslab::model::model::Model::new(0)), rule(&mut driver));
        println!("{name}: {real:?}");
        driver.finish().map_err(|code| format!("the context failed with {code}"))?;
        ensure!(real.is_ok() && model == real, "\n  the model:  {model:?}\n  the driver: {real:?}");
        Ok(())
    })
}
