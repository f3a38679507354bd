//! Toy kinds of node that pass numbers around.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use dflash_engine::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub struct Number(u64, usize);

impl Item for Number {
    const TYPE: &'static str = "numbers";

    fn bytes(&self) -> usize {
        self.1
    }
}

pub struct Word;

impl Item for Word {
    const TYPE: &'static str = "words";

    fn bytes(&self) -> usize {
        0
    }
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Params {
    /// A source's envelopes in each step.
    steps: Vec<usize>,
    /// Its items' sizes, in turn.
    sizes: Vec<usize>,
    #[schemars(range(max = 100_000))]
    delay_micros: u64,
    fail_at: Option<u64>,
    panic_at: Option<u64>,
    hang_at: Option<u64>,
    drop_odd: bool,
    wants: Option<u64>,
    label: Option<String>,
}

pub const SOURCE: u8 = 0;
pub const PASS: u8 = 1;
pub const JOIN: u8 = 2;
pub const SINK: u8 = 3;
pub const SPELL: u8 = 4;

pub struct Toy<const ROLE: u8>(Params, Context);

impl<const ROLE: u8> Node for Toy<ROLE> {
    type Params = Params;

    fn declare() -> Declaration {
        let number = Port::of::<Number>;
        let word = Port::of::<Word>;
        let (kind, inputs, outputs) = match ROLE {
            SOURCE => ("source", vec![], vec![number("out")]),
            PASS => ("pass", vec![number("in")], vec![number("out")]),
            JOIN => ("join", vec![number("left"), number("right")], vec![number("out")]),
            SINK => ("sink", vec![number("in")], vec![]),
            _ => ("spell", vec![number("in")], vec![word("out")]),
        };
        Declaration {
            kind,
            about: "",
            inputs,
            outputs,
            placement: if ROLE == SOURCE { Placement::OneCpu } else { Placement::Replicas },
        }
    }

    fn new(params: Params, context: Context) -> NodeResult<Self> {
        Ok(Self(params, context))
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        self.0.wants.iter().try_for_each(|wants| needs.require("flavour", wants))?;
        if ROLE == SOURCE {
            self.0.wants = Some(needs.take("flavour")?.unwrap_or(1));
        }
        Ok(())
    }

    fn params(&self) -> &Params {
        &self.0
    }

    fn identity(&self) -> NodeResult<Value> {
        Ok(json!({"steps": self.0.steps, "drop_odd": self.0.drop_odd}))
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        if self.0.label.as_deref() == Some("broadcast") {
            let bytes = self.1.broadcast(|| Ok(vec![self.1.rank.index as u8, rand::random(), rand::random()]))?;
            self.1.notify(Event::Metrics(&json!({"node": "broadcast", "event": bytes})));
        }
        Ok(Box::new(Running { toy: self, replica, step: 0, next: 0 }))
    }
}

struct Running<'a, const ROLE: u8> {
    toy: &'a Toy<ROLE>,
    replica: usize,
    step: usize,
    next: u64,
}

impl<const ROLE: u8> Running<'_, ROLE> {
    fn tell(&self, event: Value) {
        if ROLE == SINK {
            self.toy.1.notify(Event::Metrics(
                &json!({"node": format!("{}/{}", self.toy.1.name, self.replica), "event": event}),
            ));
        }
    }
}

impl<const ROLE: u8> Worker for Running<'_, ROLE> {
    fn resume(&mut self, from: &Resume) -> NodeResult {
        (self.step, self.next) = (from.step as usize, from.state.as_u64().unwrap_or_default());
        Ok(())
    }

    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        let Params { steps, sizes, .. } = &self.toy.0;
        let Some(&count) = steps.get(self.step) else { return Ok(None) };
        std::thread::sleep(Duration::from_micros(self.toy.0.delay_micros));
        let item = |n: u64| Outputs::of(Number(n, sizes.get(n as usize % sizes.len().max(1)).copied().unwrap_or(1)));
        let envelopes = (self.next..self.next + count as u64).map(item).collect();
        (self.step, self.next) = (self.step + 1, self.next + count as u64);
        Ok(Some(Step::train(envelopes, Counts { rows: self.next, ..Counts::default() })))
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let params = &self.toy.0;
        let mut outputs = Outputs::default();
        for &Number(n, bytes) in (0..if ROLE == JOIN { 2 } else { 1 }).flat_map(|port| work.items::<Number>(port)) {
            std::thread::sleep(Duration::from_micros(params.delay_micros * (n * 7 % 3)));
            assert_ne!(params.panic_at, Some(n), "the toy broke");
            if params.fail_at == Some(n) {
                return Err(format!("cannot stand {n}").into());
            }
            if params.hang_at == Some(n) {
                while !self.toy.1.is_stopping() {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            self.tell(json!(n));
            if ROLE != SINK && !(params.drop_odd && n % 2 == 1) {
                outputs.push(0, Number(n, bytes));
            }
        }
        Ok(outputs)
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        if ROLE == SOURCE {
            mark.state.insert(self.toy.1.name.clone(), self.next.into());
        }
        self.tell(json!(format!("mark {} {}", mark.step, json!(mark.state))));
        Ok(())
    }

    fn finish(&mut self) -> NodeResult {
        self.tell(json!("end"));
        Ok(())
    }
}

pub fn load(text: &str, settings: &[&str]) -> Result<Pipeline, Error> {
    let registry = Registry::default()
        .with::<Toy<SOURCE>>()
        .with::<Toy<PASS>>()
        .with::<Toy<JOIN>>()
        .with::<Toy<SINK>>()
        .with::<Toy<SPELL>>();
    Pipeline::parse(
        text,
        Path::new("some/toy.yaml"),
        &settings.iter().map(|&setting| setting.into()).collect::<Vec<_>>(),
        &registry,
    )
}

/// What each sink's replica saw, in order.
pub type Seen = BTreeMap<String, Vec<Value>>;

pub fn run_as(text: &str, output: &Path, rank: Rank, fresh: bool) -> (Result<Outcome, Error>, Seen) {
    run_until(text, output, rank, fresh, u64::MAX)
}

/// Interrupts the run once it has finished the step `last`.
pub fn run_until(text: &str, output: &Path, rank: Rank, fresh: bool, last: u64) -> (Result<Outcome, Error>, Seen) {
    let interrupt = Interrupt::default();
    let signal = interrupt.clone();
    let (sender, receiver) = std::sync::mpsc::channel();
    let observer = std::sync::Arc::new(move |event: Event<'_>| match event {
        Event::Metrics(line) => _ = sender.send(line.clone()),
        Event::Step(stage) if stage.steps == last => assert!(signal.save_and_stop()),
        _ => {}
    });
    let outcome = load(text, &[&format!("output={}", output.display())]).unwrap().run(RunOptions {
        fresh,
        rank,
        observer,
        interrupt,
    });
    let mut seen = Seen::new();
    receiver
        .try_iter()
        .for_each(|line| seen.entry(line["node"].as_str().unwrap().into()).or_default().push(line["event"].clone()));
    (outcome, seen)
}

pub fn run(text: &str) -> (Result<Summary, Error>, Seen) {
    let (outcome, seen) = run_as(text, tempfile::tempdir().unwrap().path(), Rank::ALONE, false);
    (
        outcome.map(|outcome| if let Outcome::Finished(summary) = outcome { *summary } else { panic!("{outcome:?}") }),
        seen,
    )
}

/// The numbers among what a replica saw.
pub fn numbers(seen: &[Value]) -> Vec<u64> {
    seen.iter().filter_map(Value::as_u64).collect()
}
