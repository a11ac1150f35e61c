//! What the model tells the checks of the three rules. No pool takes part.

use cuslab::model::model::{
    Code, GRANULARITY as PAGE, Model, On, Phase, Scope, Touch, WaitKind, Watch, covers,
};

const NULL: On = On { handle: 0, thread: 1 };

fn per_thread(thread: u64) -> On {
    On { handle: 2, thread }
}

fn created(model: &mut Model) -> On {
    On { handle: model.create_stream(0, false), thread: 1 }
}

fn watched() -> Model {
    let mut model = Model::new(1 << 30);
    model.watch = Some(Watch::default());
    model
}

fn watch(model: &mut Model) -> &mut Watch {
    model.watch.as_mut().unwrap()
}

fn waits(model: &mut Model) -> Vec<WaitKind> {
    watch(model).waits.drain(..).map(|wait| wait.kind).collect()
}

fn violations(model: &mut Model) -> usize {
    std::mem::take(&mut model.violations).len()
}

fn work(model: &mut Model, on: On) {
    model.launch(on, &[], None).unwrap();
}

fn write(model: &mut Model, on: On, address: u64, len: u64) {
    model.launch(on, &[Touch::write(address, len)], None).unwrap();
}

fn record(model: &mut Model, on: On, phase: Phase) -> usize {
    let event = model.create_event();
    watch(model).phase = phase;
    model.record(event, on).unwrap();
    watch(model).phase = Phase::Program;
    event
}

/// Two pages, mapped in order at the first address and the other way round at the second.
fn mapped_twice() -> (Model, [u64; 2], [u64; 2]) {
    let mut model = Model::new(1 << 30);
    let memory = &mut model.memory;
    let start = memory.reserve(8 * PAGE).unwrap();
    let pages = [(); 2].map(|()| memory.create(PAGE, false).unwrap());
    for (slot, page) in [(0, 0), (1, 1), (4, 1), (5, 0)] {
        memory.map(start + slot * PAGE, PAGE, pages[page]).unwrap();
        memory.set_access(start + slot * PAGE, PAGE, 0).unwrap();
    }
    (model, [start, start + 4 * PAGE], pages)
}

#[test]
fn neighbouring_pages_make_one_physical_range() {
    let (model, [first, second], _) = mapped_twice();
    let [whole] = &model.memory.physical(first, 2 * PAGE)[..] else { panic!() };
    let base = whole.start;
    let parts = model.memory.physical(second + 8, 2 * PAGE);
    let unmapped = second + 2 * PAGE..second + 2 * PAGE + 8;
    assert_eq!(parts, [base + PAGE + 8..base + 2 * PAGE, base..base + PAGE, unmapped]);
}

#[test]
fn contents_belong_to_the_page() {
    let (mut model, [first, second], _) = mapped_twice();
    model.memory.write(first + PAGE - 1, &[1, 2]);
    model.unmap(first, 2 * PAGE).unwrap();
    let (mut last, mut next) = ([0], [0]);
    model.memory.read(second + 2 * PAGE - 1, &mut last);
    model.memory.read(second, &mut next);
    assert_eq!((last, next), ([1], [2]));
}

#[test]
fn races_are_found_through_any_address() {
    let (mut model, [first, second], _) = mapped_twice();
    let [one, other] = [(); 2].map(|()| created(&mut model));
    write(&mut model, one, first, 256);
    write(&mut model, other, second, PAGE);
    write(&mut model, other, second + PAGE + 256, 256);
    assert_eq!(violations(&mut model), 0);
    write(&mut model, other, second + PAGE + 255, 1);
    assert_eq!(violations(&mut model), 1);
    model.host_access(Touch::read(first + PAGE, 1));
    assert_eq!(violations(&mut model), 1);
}

#[test]
fn a_graph_races_with_itself_through_two_addresses() {
    let (mut model, [first, second], _) = mapped_twice();
    let ([one, other], fork) = ([(); 2].map(|()| created(&mut model)), model.create_event());
    model.begin_capture(one).unwrap();
    model.record(fork, one).and_then(|()| model.stream_wait(other, fork)).unwrap();
    write(&mut model, one, first, 256);
    write(&mut model, other, second + PAGE, 256);
    assert_eq!(violations(&mut model), 1);
}

#[test]
fn unmapping_minds_only_the_work_through_that_address() {
    let (mut model, [first, second], _) = mapped_twice();
    let stream = created(&mut model);
    write(&mut model, stream, first, PAGE);
    model.unmap(second, PAGE).unwrap();
    // A later write of the same bytes through another address does not hide the first.
    write(&mut model, stream, second + PAGE, PAGE);
    model.unmap(first + PAGE, PAGE).unwrap();
    assert_eq!(violations(&mut model), 0);
    model.unmap(first, PAGE).unwrap();
    assert_eq!(violations(&mut model), 1);
}

#[test]
fn a_page_is_released_after_its_last_mapping() {
    let (mut model, [first, second], pages) = mapped_twice();
    model.unmap(first, 2 * PAGE).and_then(|()| model.unmap(second, PAGE)).unwrap();
    assert!(model.memory.release(pages[1]).is_ok());
    assert!(model.memory.release(pages[0]).is_err());
}

#[test]
fn a_long_address_range_can_be_refused() {
    let mut model = Model::new(1 << 30);
    model.memory.largest_range = Some(4 * PAGE);
    assert_eq!(model.memory.reserve(5 * PAGE), Err(Code::OutOfMemory));
    assert!(model.memory.reserve(4 * PAGE).is_ok());
}

#[test]
fn querying_the_null_stream_covers_ended_threads() {
    let (mut model, [address, _], _) = mapped_twice();
    let unrelated = created(&mut model);
    write(&mut model, per_thread(1), address, 256);
    model.destroy_stream(per_thread(1)).unwrap();
    assert_eq!(model.query_stream(NULL), Ok(false));
    model.advance_all();
    work(&mut model, unrelated);
    assert_eq!((model.query_stream(unrelated), model.query_stream(NULL)), (Ok(false), Ok(true)));
    model.host_access(Touch::write(address, 256));
    assert_eq!(violations(&mut model), 0);
}

#[test]
fn a_record_on_the_null_stream_orders_threads_and_a_query_does_not() {
    for records in [false, true] {
        let (mut model, [address, _], _) = mapped_twice();
        model.watch = Some(Watch::default());
        write(&mut model, per_thread(1), address, 256);
        if records {
            // The second record adds nothing to the first.
            record(&mut model, NULL, Phase::Pool);
            record(&mut model, NULL, Phase::Pool);
        } else {
            assert_eq!(model.query_stream(NULL), Ok(false));
        }
        write(&mut model, per_thread(2), address, 256);
        assert_eq!(violations(&mut model), usize::from(!records));
        assert_eq!(waits(&mut model), Vec::from_iter(records.then_some(WaitKind::NullRecord)));
    }
}

#[test]
fn a_query_beside_a_capture_is_a_violation() {
    let mut model = Model::new(0);
    model.begin_capture(per_thread(1)).unwrap();
    assert_eq!(model.query_stream(per_thread(2)), Ok(true));
    assert!(model.query_stream(per_thread(1)).is_err());
    assert_eq!(model.query_stream(NULL), Err(Code::CaptureImplicit));
    assert_eq!(violations(&mut model), 2);
}

#[test]
fn only_a_wait_for_unfinished_work_counts() {
    let mut model = watched();
    let [one, other] = [(); 2].map(|()| created(&mut model));
    work(&mut model, one);
    let event = record(&mut model, one, Phase::Free);
    assert_eq!(model.recorded_in(event), Some(Phase::Free));
    for waiter in [one, other, other] {
        model.stream_wait(waiter, event).unwrap();
    }
    assert_eq!(waits(&mut model), [WaitKind::Stream(Phase::Free)]);

    let mut twice = |wait: &dyn Fn(&mut Model)| {
        work(&mut model, one);
        model.record(event, one).unwrap();
        wait(&mut model);
        wait(&mut model);
        waits(&mut model)
    };
    assert_eq!(twice(&|model| model.host_wait(event).unwrap()), [WaitKind::Host(Phase::Program)]);
    let of_stream = twice(&|model| model.synchronize_stream(one).unwrap());
    assert_eq!(of_stream, [WaitKind::StreamSynchronize]);
    assert_eq!(twice(&|model| model.synchronize(0).unwrap()), [WaitKind::ContextSynchronize]);
}

#[test]
fn the_pool_proves_only_what_its_own_calls_show() {
    let mut model = watched();
    let stream = created(&mut model);
    let id = model.id(stream).unwrap();
    work(&mut model, stream);
    let freed = model.queued(id);
    record(&mut model, stream, Phase::Program);
    model.synchronize_stream(stream).unwrap();
    assert!(model.has_finished(&freed) && !covers(&model.provable(), &freed));

    work(&mut model, stream);
    let late = record(&mut model, stream, Phase::Pool);
    assert!(!covers(&model.provable(), &freed));
    model.advance_all();
    assert!(covers(&model.provable(), &freed));
    model.destroy_event(late).unwrap();
    assert!(!covers(&model.provable(), &freed));

    watch(&mut model).phase = Phase::Pool;
    assert_eq!(model.query_stream(stream), Ok(true));
    assert!(covers(&model.provable(), &freed));
    let scopes: Vec<Scope> = watch(&mut model).fences.iter().map(|fence| fence.scope).collect();
    assert_eq!(scopes, [Scope::Stream(id); 2]);
}
