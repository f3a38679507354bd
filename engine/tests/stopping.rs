//! Interrupts, resuming and stalls.

mod support;

use dflash_engine::{Error, Outcome, Rank};
use support::*;

fn slow_chain(steps: usize) -> String {
    format!(
        "nodes:
  a: {{kind: source, params: {{steps: {:?}}}}}
  b: {{kind: pass, devices: [cpu, cpu], params: {{delay_micros: 5000}}}}
  x: {{kind: sink, devices: [cpu, cpu, cpu]}}
  y: {{kind: sink, params: {{delay_micros: 5000}}}}
edges: [{{from: a, to: b, capacity: 50}}, {{from: b, to: x}}, {{from: b, to: y, capacity: 9}}]",
        vec![2; steps]
    )
}

#[test]
fn an_interrupted_run_goes_on_with_the_same_items_at_the_same_replicas() {
    let text = slow_chain(50);
    let folder = tempfile::tempdir().unwrap();
    let (stopped, before) = run_until(&text, folder.path(), Rank::ALONE, false, 7);
    assert!(matches!(stopped, Err(Error::Interrupted { saved: Some(8..50) })), "{stopped:?}");
    let (finished, after) = run_as(&text, folder.path(), Rank::ALONE, false);
    assert!(matches!(finished, Ok(Outcome::Finished(summary)) if (summary.steps, summary.counts.rows) == (50, 100)));
    for (replica, unbroken) in run(&text).1 {
        assert_eq!([&before[&replica][..], &after[&replica]].concat(), unbroken, "{replica}");
    }
}

#[test]
fn ranks_stop_at_one_step_when_any_of_them_is_interrupted() {
    let text = slow_chain(300);
    let folder = tempfile::tempdir().unwrap();
    let both = |lasts: [u64; 2]| {
        let text = &text;
        let output = folder.path();
        std::thread::scope(|scope| {
            [0, 1]
                .map(|index| {
                    scope.spawn(move || run_until(text, output, Rank { index, count: 2 }, false, lasts[index]))
                })
                .map(|thread| thread.join().unwrap())
        })
    };
    let before = both([u64::MAX, 3]);
    let after = both([u64::MAX; 2]);
    assert_eq!(before[0].1, before[1].1);
    for ((stopped, before), (finished, after)) in before.into_iter().zip(after) {
        assert!(matches!(stopped, Err(Error::Interrupted { .. })) && finished.is_ok(), "{stopped:?} {finished:?}");
        assert_eq!([numbers(&before["y/0"]), numbers(&after["y/0"])].concat(), (0..600).collect::<Vec<_>>());
    }
}

#[test]
fn a_finished_stage_is_not_run_again() {
    let text = |fail_at| {
        format!(
            "checkpoint: {{every: 1}}
nodes:
  early: {{kind: source, params: {{steps: [1, 1]}}}}
  x: {{kind: sink}}
  late: {{kind: source, after: x, params: {{steps: [1, 1, 1, 1]}}}}
  y: {{kind: sink, params: {{fail_at: {fail_at}}}}}
edges: [{{from: early, to: x}}, {{from: late, to: y}}]"
        )
    };
    let folder = tempfile::tempdir().unwrap();
    assert!(run_as(&text(2), folder.path(), Rank::ALONE, false).0.is_err());
    let (outcome, seen) = run_as(&text(99), folder.path(), Rank::ALONE, false);
    assert!(outcome.is_ok() && !seen.contains_key("x/0"));
    assert_eq!(numbers(&seen["y/0"]), [2, 3]);
}

#[test]
fn a_stall_names_who_waits_on_whom() {
    let error = run("stall_timeout: 500ms
nodes:
  a: {kind: source, params: {steps: [50]}}
  b: {kind: pass, params: {hang_at: 3}}
  c: {kind: sink}
edges: [{from: a, to: b}, {from: b, to: c}]");
    let expected =
        "nothing has moved for 500ms: b is stuck in its own work; a waits for room at b; c waits for input from b";
    assert!(error.0.as_ref().is_err_and(|error| error.to_string().starts_with(expected)), "{:?}", error.0);
}

#[test]
fn a_source_that_is_slow_but_advancing_is_no_stall() {
    let (summary, _) = run(&format!(
        "stall_timeout: 2s
nodes: {{a: {{kind: source, params: {{steps: {:?}, delay_micros: 100000}}}}, b: {{kind: sink}}}}
edges: [{{from: a, to: b}}]",
        [1; 30]
    ));
    assert_eq!(summary.unwrap().steps, 30);
}
