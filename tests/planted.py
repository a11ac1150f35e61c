#!/usr/bin/env python3
"""Plant one bug at a time in a copy of the tree, and check that a test fails.

With `--check`, only make sure that each bug can still be planted. Other arguments pick bugs by the
start of their names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "target/planted"
PROGRAMS = "--test model every_program"
SERVERS = "--test model every_server"
GRAPHS = "--test driver owning_graphs::"
OTHERS = "--test model other_users::"
USERS = "--test driver users::"


class Bug(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str = PROGRAMS


BUGS = [
    Bug(
        "rule 1: a free forgets the other users",
        "pool/free.rs",
        "self.users.fence_into(waits, self.named)",
        "self.users.fence_into(&mut Waits::default(), self.named)",
    ),
    Bug(
        "rule 1: a stream takes pending memory without waiting",
        "pool/miss/tight.rs",
        "if waits.come_before(stream) {",
        "if true {",
    ),
    Bug(
        "rule 1: what a block leaves of pending memory counts as finished",
        "pool/miss/tight.rs",
        "waits: parked.waits.clone()",
        "waits: Waits::default()",
    ),
    Bug(
        "rule 1: cuMemFree forgets the earlier owners of a block",
        "pool/as_driver.rs",
        ".chain([earlier])",
        ".chain([Ticket { number: 0, ..earlier }])",
        "--test driver interposed::",
    ),
    Bug(
        "overflow: a block on host pages goes into its arena",
        "pool/free.rs",
        "self.stays_home() && parts.iter().all(|&part| is_in_heap(part))",
        "self.stays_home()",
        "--test model overflow",
    ),
    Bug(
        "overflow: host pages come before the callback",
        "pool/miss/tight.rs",
        " || is_provisional()",
        " || (false && is_provisional())",
        "--test model overflow",
    ),
    Bug(
        "overflow: a block takes no device pages",
        "pool/miss/plan.rs",
        "(self.free_pages(ANY_RANK, zones),",
        "(self.free_pages(ANY_RANK, &[]),",
        "--test model every_program_that_overflows",
    ),
    Bug(
        "overflow: the free of a plain block does not wait",
        "plug/interposer/overflowed.rs",
        "unsafe { primary.cu.synchronize() }",
        "Ok::<(), crate::Error>(())",
        "--test driver interposed::",
    ),
    Bug(
        "rule 4: a free queues nothing on the null stream",
        "plug/interposer/ordered.rs",
        "driver.record(event, stream)?;",
        "if stream != Handle::NULL { driver.record(event, stream)?; }",
        "--test driver interposed::",
    ),
    Bug(
        "rule 1: another context's stream does not wait for the pending free that it gets",
        "plug/interposer/pending.rs",
        "unsafe { cu.stream_wait(stream.0, event, 0) }",
        "Ok(())",
        "--test driver interposed::pending",
    ),
    Bug(
        "rule 4: warm requests never fence the earlier owners",
        "pool/as_driver.rs",
        "state.taken_warm > state.warm_share",
        "state.taken_warm == 0",
        "--test driver interposed::",
    ),
    Bug(
        "rule 4: a block is cached without a wait",
        "plug/interposer/plain.rs",
        "unsafe { context.cu.synchronize() }",
        "Ok::<(), crate::Error>(())",
        "--test driver interposed::",
    ),
    Bug(
        "rule 2: a fence from a poll counts as prompt",
        "order/stream.rs",
        "self.fence(ticket, Timing::Late, reach.names(self.serial))?;",
        "self.fence(ticket, Timing::Prompt, reach.names(self.serial))?;",
    ),
    Bug(
        "captures: a request touches streams that it does not name",
        "order/reach.rs",
        "self.has_others || self.names(serial)",
        "self.has_others || serial > 0",
    ),
    Bug(
        "rule 2: a poll records an event on the null stream",
        "order/stream.rs",
        "(self.key == Key::Null || !self.name.is_here(self.driver()))",
        "!self.name.is_here(self.driver())",
    ),
    Bug(
        "rule 2: a last resort is not counted",
        "pool/waiting.rs",
        "HostWait::Late(_) | HostWait::Contexts(_))",
        "HostWait::Contexts(_))",
    ),
    Bug(
        "rule 3: a new stream needs no fence",
        "pool/shelf.rs",
        "unfenced <= self.allowance.limit()",
        "unfenced <= (self.allowance.limit().saturating_add(16 << 20))",
    ),
    Bug(
        "rule 3: an allowance ignores the budget",
        "order/budget.rs",
        "granted = wanted.min(available - available / (self.over_rest + 1));",
        "granted = wanted;",
    ),
    Bug(
        "rule 3: short blocks lie on large pages",
        "pool/miss/wanted.rs",
        "(_, true) => &[Medium, Small],",
        "(_, true) => &[Large, Medium, Small],",
    ),
    Bug(
        "rule 3: pages are as large as they can be",
        "pool/miss/growth.rs",
        "(room / share).clamp(1, most)",
        "(room / share).max(most)",
    ),
    Bug(
        "windows: a window is unmapped under pending work",
        "pool/stock.rs",
        "let waits = std::mem::take(&mut window.waits);",
        "let waits = { window.waits.gates.clear(); Waits::default() };",
        "--test model windows::",
    ),
    Bug(
        "windows: a window is used again after a page has left it",
        "pool/stock.rs",
        "self.space.behind(window.window.range) == window.runs",
        "true",
        "--test model windows::",
    ),
    Bug(
        "windows: the parts behind a block wait for nothing",
        "pool/free.rs",
        "Freed::Span(part.span), waits.clone()",
        "Freed::Span(part.span), Waits::default()",
    ),
    Bug(
        "windows: a sleep does not discard a block in a window",
        "pool/sleep.rs",
        "stock.space.behind(block)",
        "[block]",
        "--test driver sleep::",
    ),
    Bug(
        "graphs: the wait node is left out",
        "order/nodes.rs",
        "driver.add_wait_node(info.graph, event, &first)?;",
        "",
    ),
    Bug(
        "graphs: the record node is left out",
        "order/nodes.rs",
        "driver.add_record_node(stream, info.graph, event, &last)",
        "Ok(())",
    ),
    Bug(
        "graphs: scratch is reused on any stream of the capture",
        "order/nodes.rs",
        "count <= self.of(chain)",
        "count <= self.of(chain) || true",
    ),
    Bug(
        "graphs: only one first node waits for its turn",
        "order/nodes.rs",
        "event, &first)?;",
        "event, &first[..1])?;",
        OTHERS,
    ),
    Bug(
        "graphs: the turn ends after only one last node",
        "order/nodes.rs",
        "event, &last)",
        "event, &last[..1])",
        OTHERS,
    ),
    Bug(
        "graphs: a free does not wait for the graphs that use the block",
        "bridge/graphs.rs",
        "users.add_gate(touch.capture.clone());",
        "let _ = (&users, touch);",
        GRAPHS,
    ),
    Bug(
        "graphs: a launch does not wait for its rivals",
        "bridge/footprint.rs",
        "self.wait_for_rivals(pending, name)?;",
        "",
        "--test driver owning_graphs::",
    ),
    Bug(
        "captures: a drop ignores the captures of other threads",
        "order/capture_lock.rs",
        "is_concerned && self.thread",
        "false && is_concerned && self.thread",
        "--test driver other_threads::",
    ),
    Bug(
        "windows: a block in a window has no earlier owner",
        "pool/miss/windows.rs",
        "node: WINDOWED }, ticket)",
        "node: WINDOWED }, ticket & 0)",
        "--test model",
    ),
    Bug(
        "windows: a window stays mapped only for its block's own stream",
        "pool/free.rs",
        "core.stock.send(Freed::Window(Box::new(window)), waits);",
        "waits.tickets.truncate(1); core.stock.send(Freed::Window(Box::new(window)), waits);",
        OTHERS,
    ),
    Bug(
        "growth: a cut tail does not wait for a kernel on another stream",
        "bridge/memory/in_place.rs",
        "!self.gather(&state.history)?",
        "false",
        "--test driver growth::",
    ),
    Bug(
        "growth: a cut tail does not wait for the thread that cuts it",
        "pool/growable.rs",
        "owned.add_stream_of_this_thread(users)?;",
        "",
        OTHERS,
    ),
    Bug(
        "sleep: the peers are not waited for",
        "pool/sleep.rs",
        "copied().map(Some);",
        "copied().map(Some).take(0);",
        OTHERS,
    ),
    Bug(
        "users: a capture waits only for a block's last user",
        "pool/graphs/capture.rs",
        "nodes.extend(info.frontier)",
        "nodes = info.frontier",
        USERS,
    ),
    Bug(
        "users: a pinned buffer remembers only its last upload",
        "bridge/host_memory.rs",
        "*kind == Access::Read && earlier.is_on(&tracked)",
        "*kind == Access::Read",
        USERS,
    ),
    Bug(
        "users: one half of a split buffer stands for both",
        "bridge/memory/uses.rs",
        "access == Access::Write && !self.divided.load(Ordering::Relaxed)",
        "access == Access::Write",
        USERS,
    ),
    Bug(
        "users: a raw block that becomes a buffer has no earlier owner",
        "pool/owned.rs",
        "size, state.stream.now())",
        "size, 0)",
        USERS,
    ),
    Bug(
        "users: a recycled arena keeps its counts",
        "pool/arena.rs",
        "(key, name, Tally::default())",
        "(key, name, self.tally)",
        USERS,
    ),
    Bug(
        "controls: a lower limit does not wait for freed memory",
        "pool/controls.rs",
        "[prompt_waits, last_resorts]",
        "[last_resorts, last_resorts]",
        "--test driver controls::",
    ),
    Bug(
        "controls: a refused limit has given memory back",
        "pool/controls.rs",
        "stock.held() - stock.returnable_bytes() > most",
        "false",
    ),
    Bug(
        "controls: chunks that are written side by side share one event",
        "api/view.rs",
        "self.view.memory.divide();",
        "",
        "--test driver porting::",
    ),
    Bug(
        "growth: a cut tail does not wait for its readers",
        "pool/growable.rs",
        "users.fence_into(waits, None)?;",
        "",
        SERVERS,
    ),
    Bug(
        "growth: a tail that is added again stays in the backlog",
        "pool/growable.rs",
        "Arc::strong_count(window) > 2",
        "Arc::strong_count(window) > 1000",
        SERVERS,
    ),
    Bug(
        "sharing: the page of a shared block is reused",
        "pool/free.rs",
        "Freed::Shared(block.span)",
        "Freed::Span(block.span)",
        SERVERS,
    ),
    Bug(
        "sleep: running work is not waited for",
        "pool/sleep.rs",
        "self.wait_for_all_work(stock)?;",
        "",
        SERVERS,
    ),
    Bug(
        "sleep: the shelves stay open",
        "pool/sleep.rs",
        "self.0.arenas.set_closed(true);",
        "",
        "--test driver sleep::",
    ),
    Bug(
        "sleep: discarded blocks are not zeroed",
        "pool/sleep.rs",
        "intersection(discarded, &pages)",
        "intersection(&discarded[..0], &pages)",
        SERVERS,
    ),
]


def is_caught(bug: Bug) -> bool:
    path = COPY / "src" / bug.file
    right = path.read_text()
    path.write_text(right.replace(bug.right, bug.wrong))
    command = ["cargo", "test", *bug.tests.split()]
    environment = os.environ | {"PROPTEST_MAX_SHRINK_TIME": "1"}
    done = subprocess.run(
        command, cwd=COPY, env=environment, capture_output=True, text=True, check=False
    )
    path.write_text(right)
    if "\nrunning " not in done.stdout:
        print(f"{bug.name}: the tests did not run\n{done.stderr}", flush=True)
        return False
    return done.returncode != 0


def main() -> None:
    for bug in BUGS:
        if (ROOT / "src" / bug.file).read_text().count(bug.right) != 1:
            sys.exit(f"{bug.name}: src/{bug.file} must have {bug.right!r} once")
    if sys.argv[1:] == ["--check"]:
        return
    ignored = shutil.ignore_patterns("target", ".*")
    shutil.copytree(ROOT, COPY, ignore=ignored, dirs_exist_ok=True, copy_function=shutil.copy)
    missed = 0
    for bug in BUGS:
        if bug.name.startswith(tuple(sys.argv[1:]) or ""):
            caught = is_caught(bug)
            print(f"{'caught' if caught else 'MISSED'}  {bug.name}", flush=True)
            missed += not caught
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
