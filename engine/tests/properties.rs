//! Seeded random graphs and damaged files, against a model of what must come out.

mod support;

use dflash_engine::Rank;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use support::*;

/// For each step and each envelope, its numbers.
type Flow = Vec<Vec<Vec<u64>>>;

struct Case {
    file: Value,
    /// Each sink with its replicas and what must reach it.
    sinks: Vec<(String, usize, Flow)>,
    /// A node that some number reaches, and that number.
    victim: Option<(String, u64)>,
}

fn case(random: &mut StdRng) -> Case {
    let steps: Vec<usize> = (0..random.random_range(1..7)).map(|_| random.random_range(0..6)).collect();
    let mut all = 0..;
    let source: Flow = steps.iter().map(|&count| all.by_ref().take(count).map(|n| vec![n]).collect()).collect();
    let mut nodes = json!({"n0": {"kind": "source", "params": {"steps": steps, "sizes": [1, 900, 30]}}});
    let mut edges = vec![];
    let mut producers = vec![("n0".to_owned(), source)];
    let mut sinks = vec![];
    let mut victims = vec![];
    let count = random.random_range(2..9);
    for number in 1..count {
        let name = format!("n{number}");
        let replicas = random.random_range(1..5);
        let drop_odd = random.random_ratio(1, 5);
        let kind = if number + 1 == count { "sink" } else { *["pass", "pass", "join", "sink"].choose(random).unwrap() };
        let mut flow: Flow = steps.iter().map(|&count| vec![vec![]; count]).collect();
        for port in if kind == "join" { &[".left", ".right"][..] } else { &[""] } {
            let (from, input) = producers.choose(random).unwrap();
            flow.iter_mut().flatten().zip(input.iter().flatten()).for_each(|(all, some)| all.extend(some));
            let bytes = *[None, Some(1), Some(1000)].choose(random).unwrap();
            edges.push(json!({"from": from, "to": format!("{name}{port}"), "capacity": random.random_range(1..5), "bytes": bytes}));
        }
        let params = json!({"delay_micros": *[0, 0, 50, 400].choose(random).unwrap(), "drop_odd": drop_odd});
        nodes[&name] = json!({"kind": kind, "devices": vec!["cpu"; replicas], "params": params});
        victims.extend(flow.concat().concat().choose(random).map(|&n| (name.clone(), n)));
        if kind == "sink" {
            sinks.push((name, replicas, flow));
        } else {
            flow.iter_mut().flatten().for_each(|numbers| numbers.retain(|n| !drop_odd || n % 2 == 0));
            producers.push((name, flow));
        }
    }
    let checkpoint = json!({"every": random.random_range(1..4)});
    Case {
        file: json!({"checkpoint": checkpoint, "nodes": nodes, "edges": edges}),
        sinks,
        victim: victims.choose(random).cloned(),
    }
}

/// What one replica of a sink must see from the step after `done`, with a null for each mark and for the end.
fn expected(flow: &Flow, replica: usize, of: usize, done: usize) -> Vec<Value> {
    let mut seen = Vec::new();
    let mut turns = (0..of).cycle();
    for (step, envelopes) in flow.iter().enumerate() {
        let own: Vec<_> =
            envelopes.iter().filter(|_| turns.next() == Some(replica)).flatten().map(|&n| json!(n)).collect();
        seen.extend(own.into_iter().chain([Value::Null]).filter(|_| step >= done));
    }
    seen.into_iter().chain([Value::Null]).collect()
}

fn saw(seen: &Seen, sink: &str, replica: usize) -> Vec<Value> {
    let events = seen.get(&format!("{sink}/{replica}")).into_iter().flatten();
    events.map(|event| if event.is_u64() { event.clone() } else { Value::Null }).collect()
}

#[test]
fn random_graphs_end_and_never_lose_repeat_or_reorder_an_item() {
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let folder = tempfile::tempdir().unwrap();
        let Case { file, sinks, victim } = case(random);
        let mut done = 0;
        if let Some((node, number)) = victim.filter(|_| seed % 2 == 1) {
            let mut failing = file.clone();
            failing["nodes"][&node]["params"][if seed % 8 == 1 { "panic_at" } else { "fail_at" }] = number.into();
            let (outcome, seen) = run_as(&failing.to_string(), folder.path(), Rank::ALONE, false);
            assert!(outcome.is_err_and(|error| error.to_string().starts_with(&node)), "seed {seed}");
            for (sink, of, flow) in &sinks {
                assert!((0..*of).all(|r| expected(flow, r, *of, 0).starts_with(&saw(&seen, sink, r))), "seed {seed}");
            }
            let saved = |step: &usize| folder.path().join(format!("checkpoints/step-{step}")).exists();
            done = (1..7).rfind(saved).unwrap_or(0);
        }
        let (outcome, seen) = run_as(&file.to_string(), folder.path(), Rank::ALONE, false);
        assert!(outcome.is_ok(), "seed {seed}: {outcome:?}");
        for (sink, of, flow) in &sinks {
            (0..*of).for_each(|r| assert_eq!(saw(&seen, sink, r), expected(flow, r, *of, done), "seed {seed}"));
        }
    }
}

#[test]
fn mutated_files_are_loaded_or_refused_and_never_panic() {
    let file = "version: 1\nvars: {n: 3, d: [cpu, cpu:1]}\ncheckpoint: {every: 20m, keep: 2}\nx-base: &b {delay_micros: 1e2}\n\
                nodes:\n  a: {kind: source, params: {steps: [1, '${n}']}}\n  b:\n    kind: join\n    devices: ${d}\n    \
                params: {<<: *b, label: é}\n  c: {kind: sink}\nedges:\n  - {from: a, to: b.left, bytes: 16GB}\n  - {from: a, \
                to: b.right, capacity: '2'}\n  - {from: b.out, to: c}\n";
    let pieces = [
        "",
        ":",
        "- ",
        "[",
        "]",
        "{",
        "}",
        "${",
        "$",
        "*b",
        "&b ",
        "<<: ",
        "\n",
        "\t",
        "'",
        "\"",
        "~",
        "!!x ",
        "-1",
        "1e999",
        ".nan",
        "99999999999999999999",
        "é",
        "\0",
        "a",
        "c",
        ".",
        "after: c, ",
        "? ",
        "---\n",
    ];
    assert!(load(file, &[]).is_ok(), "{:?}", load(file, &[]).err());
    let random = &mut StdRng::seed_from_u64(0);
    let mut loaded = 0;
    for _ in 0..5000 {
        let mut text: Vec<char> = file.chars().collect();
        for _ in 0..random.random_range(1..3) {
            let start = random.random_range(0..text.len());
            let end = text.len().min(start + random.random_range(0..3));
            text.splice(start..end, pieces.choose(random).unwrap().chars());
        }
        let setting =
            format!("{}={}", ["n", "edges.1.bytes", "nodes.b"].choose(random).unwrap(), pieces.choose(random).unwrap());
        let settings = [setting.as_str()];
        match load(&String::from_iter(text), &settings[..usize::from(random.random_ratio(1, 4))]) {
            Ok(pipeline) => loaded += usize::from(!pipeline.outline().nodes.is_empty()),
            Err(error) => assert!(error.to_string().contains("fault")),
        }
    }
    assert!((50..4950).contains(&loaded), "{loaded}");
}
