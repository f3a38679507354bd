//! Order, bounds, failure and ending.

mod support;

use dflash_engine::{Outcome, Rank, Status};
use rand::{RngExt, SeedableRng};
use serde_json::json;
use support::{numbers, run, run_as};

fn cpus(count: usize) -> String {
    format!("[{}]", vec!["cpu"; count].join(", "))
}

const SIMPLE: &str = "nodes: {a: {kind: source, params: {steps: [2, 1]}}, b: {kind: sink}}\nedges: [{from: a, to: b}]";

#[test]
fn marks_reach_every_replica_after_its_share_with_the_sources_state() {
    let (summary, seen) =
        run("nodes: {a: {kind: source, params: {steps: [3, 0, 1]}}, b: {kind: sink, devices: [cpu, cpu]}}
edges: [{from: a, to: b, capacity: 1}]");
    let marks = [r#"mark 1 {"a":3}"#, r#"mark 2 {"a":3}"#, r#"mark 3 {"a":4}"#];
    assert_eq!(json!(seen["b/0"]), json!([0, 2, marks[0], marks[1], marks[2], "end"]));
    assert_eq!(json!(seen["b/1"]), json!([1, marks[0], marks[1], 3, marks[2], "end"]));
    let summary = summary.unwrap();
    assert_eq!(
        (summary.status, summary.steps, summary.counts.rows, summary.measurements.edges[0].envelopes),
        (Status::Finished, 3, 4, 4)
    );
}

#[test]
fn forks_and_joins_keep_the_order_whatever_the_replicas_capacities_and_delays() {
    for seed in 0..60 {
        let mut random = rand::rngs::StdRng::seed_from_u64(seed);
        let steps: Vec<u64> = (0..6).map(|_| random.random_range(0..7)).collect();
        let mut node = |kind, extra| {
            let devices = cpus(random.random_range(1..5));
            let delay = random.random_range(0..200);
            format!("{{kind: {kind}, devices: {devices}, params: {{delay_micros: {delay}{extra}}}}}")
        };
        let [all, evens, join, last] =
            [node("pass", ""), node("pass", ", drop_odd: true"), node("join", ""), node("pass", "")];
        let ends =
            [("a", "all"), ("a", "evens"), ("all", "j.left"), ("evens", "j.right"), ("j", "last"), ("last", "z")];
        let edges = ends.map(|(from, to)| {
            format!(
                "{{from: {from}, to: {to}, capacity: {}, bytes: {}}}",
                random.random_range(1..4),
                random.random_range(1..4)
            )
        });
        let (summary, seen) = run(&format!(
            "nodes: {{a: {{kind: source, params: {{steps: {steps:?}}}}}, all: {all}, evens: {evens}, j: {join}, last: {last}, z: {{kind: sink}}}}\nedges: [{}]",
            edges.join(", ")
        ));
        let expected: Vec<_> = (0..steps.iter().sum()).flat_map(|n| vec![n; 2 - n as usize % 2]).collect();
        assert_eq!((summary.unwrap().steps, numbers(&seen["z/0"])), (6, expected), "seed {seed}");
    }
}

#[test]
fn a_join_of_unequal_sources_takes_what_each_has() {
    let (summary, seen) = run("nodes:
  a: {kind: source, params: {steps: [1, 2]}}
  b: {kind: source, params: {steps: [3, 0, 1]}}
  j: {kind: join}
  p: {kind: pass, devices: [cpu, cpu]}
  z: {kind: sink}
edges: [{from: a, to: j.left, capacity: 1}, {from: b, to: j.right, capacity: 1}, {from: j, to: p}, {from: p, to: z}]");
    let marks = [r#"mark 1 {"a":1,"b":3}"#, r#"mark 2 {"a":3,"b":3}"#, r#"mark 3 {"b":4}"#];
    assert_eq!(json!(seen["z/0"]), json!([0, 0, 1, 2, marks[0], 1, 2, marks[1], 3, marks[2], "end"]));
    assert_eq!(summary.unwrap().counts.rows, 7);
}

#[test]
fn bytes_in_flight_stay_within_the_bound_and_an_oversized_item_passes_alone() {
    let edge = |sizes| {
        let (summary, seen) = run(&format!(
            "nodes: {{a: {{kind: source, params: {{steps: [40], sizes: {sizes}}}}}, b: {{kind: sink, params: {{delay_micros: 2000}}}}}}
edges: [{{from: a, to: b, capacity: 8, bytes: 45}}]"
        ));
        assert_eq!(numbers(&seen["b/0"]), (0..40).collect::<Vec<_>>());
        summary.unwrap().measurements.edges.remove(0)
    };
    assert_eq!(edge("[10]").peak_bytes, 40);
    assert_eq!(edge("[1]").peak_envelopes, 8);
    assert_eq!(edge("[10, 10, 30000, 10]").peak_bytes, 30_000);
}

#[test]
fn a_failure_or_a_panic_anywhere_stops_all_and_is_the_cause_reported() {
    for culprit in ["b", "c", "z"] {
        for (how, cause) in [("fail_at", "cannot stand 17"), ("panic_at", "the toy broke")] {
            let params = |node| if node == culprit { format!("{{{how}: 17}}") } else { "{}".into() };
            let (summary, seen) = run(&format!(
                "nodes:
  a: {{kind: source, params: {{steps: {:?}}}}}
  b: {{kind: pass, devices: [cpu, cpu, cpu], params: {}}}
  c: {{kind: pass, params: {}}}
  z: {{kind: sink, params: {}}}
edges: [{{from: a, to: b, capacity: 1}}, {{from: b, to: c}}, {{from: c, to: z, capacity: 1}}]",
                [5; 100],
                params("b"),
                params("c"),
                params("z")
            ));
            let error = summary.unwrap_err().to_string();
            assert!(error.starts_with(culprit) && error.contains(cause), "{error}");
            assert!(
                !seen.get("z/0").is_some_and(|seen| seen.contains(&json!("end"))),
                "a failed run must not look finished"
            );
        }
    }
}

#[test]
fn needs_merge_at_a_fork_and_a_conflict_names_both_nodes() {
    let text = |second| {
        format!(
            "nodes: {{a: {{kind: source}}, p: {{kind: pass}}, x: {{kind: sink, params: {{wants: 5}}}}, y: {{kind: sink, params: {{wants: {second}}}}}}}
edges: [{{from: a, to: p}}, {{from: p, to: x}}, {{from: a, to: y}}]"
        )
    };
    let folder = tempfile::tempdir().unwrap();
    run_as(&text("null"), folder.path(), Rank::ALONE, false).0.unwrap();
    let as_run: serde_json::Value =
        serde_yaml::from_slice(&std::fs::read(folder.path().join("pipeline.yaml")).unwrap()).unwrap();
    assert_eq!(as_run["nodes"]["a"]["params"]["wants"], 5);
    let error = run(&text("6")).0.unwrap_err().to_string();
    assert!(
        error.contains("x needs") && error.contains("y needs") && error.contains('5') && error.contains('6'),
        "{error}"
    );
}

#[test]
fn after_holds_a_part_back() {
    let (summary, seen) = run("nodes:
  late: {kind: source, after: y, params: {steps: [1]}}
  x: {kind: sink}
  early: {kind: source, params: {steps: [1]}}
  y: {kind: sink, params: {fail_at: 0}}
edges: [{from: late, to: x}, {from: early, to: y}]");
    assert!(summary.is_err() && seen.is_empty());
}

#[test]
fn nothing_in_the_output_folder_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let again = |text: &str, fresh| run_as(text, folder.path(), Rank::ALONE, fresh).0;
    std::fs::write(folder.path().join("pipeline.yaml"), "mine").unwrap();
    assert!(again(SIMPLE, true).unwrap_err().to_string().contains("holds pipeline.yaml"));
    std::fs::rename(folder.path().join("pipeline.yaml"), folder.path().join("notes.txt")).unwrap();
    assert!(matches!(again(SIMPLE, false), Ok(Outcome::Finished(_))));
    assert!(matches!(again(SIMPLE, false), Ok(Outcome::AlreadyFinished)));
    assert!(again(&format!("seed: 1\n{SIMPLE}"), false).unwrap_err().to_string().contains("--fresh"));
    assert!(matches!(again(SIMPLE, true), Ok(Outcome::Finished(_))));
    assert!(folder.path().join("previous.1/summary.json").exists() && folder.path().join("notes.txt").exists());
}

#[test]
fn ranks_share_a_fresh_broadcast_and_each_others_failures() {
    let folder = tempfile::tempdir().unwrap();
    let both = |texts: [&str; 2]| {
        std::thread::scope(|scope| {
            let threads = [1, 0].map(|index| {
                let text = texts[index];
                let output = folder.path();
                let thread = scope.spawn(move || run_as(text, output, Rank { index, count: 2 }, true));
                // Rank 1 first meets what the run before left behind.
                std::thread::sleep(std::time::Duration::from_millis(300));
                thread
            });
            threads.map(|thread| thread.join().unwrap())
        })
    };
    let text = SIMPLE.replace("kind: sink", "kind: sink, params: {label: broadcast}");
    for _ in 0..2 {
        let [(second, second_saw), (first, first_saw)] = both([&text, &text]);
        assert!(first.is_ok() && second.is_ok());
        assert_eq!((&first_saw["broadcast"], &first_saw["broadcast"][0][0]), (&second_saw["broadcast"], &json!(0)));
    }
    for (outcome, _) in both([&text, &format!("seed: 1\n{text}")]) {
        assert!(outcome.unwrap_err().to_string().contains("runs a different pipeline"));
    }
}
