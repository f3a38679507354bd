//! Faults of pipeline files, variables and `--set`.

mod support;

use dflash_engine::Error;
use support::load;

const GOOD: &str = "vars: {count: [2], name: x}
nodes:
  a: {kind: source, params: {steps: '${count}'}}
  b: {kind: sink}
edges: [{from: a, to: b}]";

fn faults(text: &str, settings: &[&str]) -> Vec<String> {
    match load(text, settings) {
        Err(Error::Invalid(faults)) => faults.0.iter().map(ToString::to_string).collect(),
        _ => panic!("no fault in {text}"),
    }
}

#[test]
fn every_fault_comes_at_once_with_its_place_and_the_nearest_name() {
    let text = "\
version: 1
outptu: runs
nodes:
  first: {kind: source, devices: [cuda:0]}
  second:
    kind: pass
    params:
      delay_micro: 3
      fail_at: soon
      steps: [1, -2]
  third: {kind: snik}
  second: {kind: pass}
  words: {kind: spell, devices: [gpu]}
  last: {kind: sink}
  lonely: {kind: sink}
  ring1: {kind: pass}
  ring2: {kind: pass, params: {label: '${nmae}', delay_micros: 200000}}
edges:
  - {from: first.ot, to: second, capacity: 0}
  - {from: secnod, to: words, bytes: 0}
  - {from: words, to: last}
  - {from: ring1, to: ring2}
  - {from: ring2, to: ring1}
vars: {name: x}
";
    let expected = [
        "2:1: outptu: unknown key \"outptu\"; did you mean \"output\"?",
        "4:25: nodes.first.devices: a source runs as one replica on the CPU",
        "8:7: nodes.second.params.delay_micro: unknown key \"delay_micro\"; did you mean \"delay_micros\"?",
        "9:7: nodes.second.params.fail_at: must be a number, not \"soon\"",
        "10:18: nodes.second.params.steps.1: invalid value: integer `-2`, expected usize",
        "11:11: nodes.third.kind: unknown kind \"snik\"; did you mean \"sink\"?",
        "12:3: nodes.second: \"second\" appears twice; rename or remove one",
        "13:24: nodes.words.devices: unknown device \"gpu\"; use auto, cpu, cpu:N or cuda:N",
        "15:3: nodes.lonely: its input \"in\" is not connected; add an edge from a node that gives numbers",
        "17:32: nodes.ring2.params.label: unknown variable \"nmae\"; did you mean \"name\"?",
        "17:50: nodes.ring2.params.delay_micros: must be at most 100000, not 200000",
        "19:6: edges.0.from: unknown output \"ot\"; did you mean \"out\"?",
        "19:34: edges.0.capacity: must be at least 1, not 0",
        "20:6: edges.1.from: unknown node \"secnod\"; did you mean \"second\"?",
        "20:31: edges.1.bytes: must be a size above zero such as 16GiB, not 0",
        "21:5: edges.2: words gives words, but last takes numbers",
        "23:5: edges.4: this edge closes a cycle: ring1 -> ring2 -> ring1; remove one of its edges",
    ];
    assert_eq!(faults(text, &[]), expected.map(|fault| format!("some/toy.yaml:{fault}")));
}

#[test]
fn set_reaches_variables_and_any_key_and_is_blamed_for_its_own_faults() {
    let output = |settings| load(GOOD, settings).unwrap().output().display().to_string();
    assert_eq!(output(&["output=${here}/${name}-$${name}", "name=a b: *c"]), "some/a b: *c-${name}");
    assert_eq!(output(&["output=2024", "edges.0.capacity='3'", "count=[1, 2]"]), "2024");
    assert_eq!(
        faults(GOOD, &["cuont=3"]),
        ["--set cuont=3: cuont: unknown variable or key \"cuont\"; did you mean \"count\"?"]
    );
    assert_eq!(
        faults(GOOD, &["edges.0.capacity=0"]),
        ["--set edges.0.capacity=0: edges.0.capacity: must be at least 1, not 0"]
    );
    assert!(faults(GOOD, &["edges.1.capacity=1"])[0].contains("lists count from 0"));
    assert!(faults(GOOD, &["nodes.c.params.x=1"])[0].contains("unknown node \"c\""));
    assert!(faults(GOOD, &["name"])[0].contains("KEY=VALUE"));
    assert!(faults(GOOD, &["count=${name}", "name=${count}"])[0].contains("count -> name -> count"));
}

#[test]
fn files_as_people_save_them_load() {
    let merged = "vars: {base: &base {kind: pass, devices: cpu}}
nodes:
  a: {kind: source}
  b: {<<: *base, params: {delay_micros: 1e2, drop_odd: 'true', label: 7, wants: null}}
  c: {<<: *base, kind: sink}
edges: [{from: a, to: b, bytes: 16GB}, {from: b.out, to: c.in, bytes: 1.5 GiB}]";
    for text in [merged.to_owned(), format!("\u{feff}---\r\n{}\r\n", merged.replace('\n', "\r\n"))] {
        assert_eq!(load(&text, &[]).unwrap().outline().edges.len(), 2);
    }
}

#[test]
fn what_could_never_run_is_refused() {
    let join = "nodes: {a: {kind: source}, b: {kind: source}, j: {kind: join}}\nedges: [{from: a, to: j.left}, {from: b, to: j.right}]";
    for (text, setting, message) in [
        (GOOD, "nodes.b.after=a", "a is connected to this node"),
        (GOOD, "nodes.b.devices=[]", "at least one device"),
        (GOOD, "edges=[{from: a, to: b}, {from: a, to: b}]", "already fed"),
        (GOOD, "checkpoint={every: often}", "a duration such as 20m"),
        (GOOD, "version=2", "at most 1"),
        (join, "nodes.j.devices=[cpu, cpu]", "joins different sources"),
        (join, "edges.0.to=j", "several inputs"),
        ("nodes: {../up: {kind: source}}", "seed=0", "also a folder's"),
        ("nodes: [a", "seed=0", "some/toy.yaml:"),
        ("", "seed=0", "at least one node"),
    ] {
        let found = faults(text, &[setting]);
        assert!(found.iter().any(|fault| fault.contains(message)), "{setting}: {found:?}");
    }
}

#[test]
fn files_that_expand_without_bound_are_refused() {
    let aliases: String = (1..30).map(|i| format!("  a{i}: &a{i} [*a{0}, *a{0}, *a{0}]\n", i - 1)).collect();
    assert_eq!(faults(&format!("vars:\n  a0: &a0 x\n{aliases}"), &[]).len(), 1);
    let variables: String = (1..31).map(|i| format!("  v{i}: ${{v{0}}}${{v{0}}}${{v{0}}}\n", i - 1)).collect();
    assert!(
        faults(&format!("output: ${{v30}}\nnodes: {{a: {{kind: source}}}}\nvars:\n  v0: x\n{variables}"), &[])[0]
            .contains("16 MiB")
    );
}
