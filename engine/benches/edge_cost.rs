//! What it costs to pass one item over an edge, beside a bare crossbeam channel of the same capacity.

use std::path::Path;
use std::time::Instant;

use dflash_engine::*;

const STEPS: u64 = 200;
const PER_STEP: u64 = 1000;

struct Number(u64);

impl Item for Number {
    const TYPE: &'static str = "numbers";

    fn bytes(&self) -> usize {
        size_of_val(&self.0)
    }
}

struct End<const SENDS: bool>(u64);

impl<const SENDS: bool> Node for End<SENDS> {
    type Params = NoParams;

    fn declare() -> Declaration {
        let ports = vec![Port::of::<Number>("numbers")];
        let (kind, inputs, outputs) = if SENDS { ("source", vec![], ports) } else { ("sink", ports, vec![]) };
        Declaration { kind, about: "", inputs, outputs, placement: Placement::OneCpu }
    }

    fn new(_: NoParams, _: Context) -> NodeResult<Self> {
        Ok(Self(0))
    }

    fn params(&self) -> &NoParams {
        &NoParams {}
    }

    fn worker(&self, _: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Ok(Box::new(Self(0)))
    }
}

impl<const SENDS: bool> Worker for End<SENDS> {
    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        self.0 += 1;
        let envelopes = || (0..PER_STEP).map(|number| Outputs::of(Number(number))).collect();
        Ok((self.0 <= STEPS).then(|| Step::train(envelopes(), Counts::default())))
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        self.0 += work.items::<Number>(0).map(|number| number.0).sum::<u64>();
        Ok(Outputs::default())
    }
}

fn main() -> NodeResult {
    let registry = Registry::default().with::<End<true>>().with::<End<false>>();
    let items = STEPS * PER_STEP;
    for capacity in [2, 32] {
        let folder = tempfile::tempdir()?;
        let text = format!(
            "{{nodes: {{a: {{kind: source}}, b: {{kind: sink}}}}, edges: [{{from: a, to: b, capacity: {capacity}}}]}}"
        );
        let pipeline =
            Pipeline::parse(&text, Path::new(""), &[format!("output={}", folder.path().display())], &registry)?;
        let Outcome::Finished(summary) = pipeline.run(RunOptions::default())? else {
            return Err("it did not run".into());
        };
        let (sender, receiver) = crossbeam::channel::bounded(capacity);
        let start = Instant::now();
        std::thread::spawn(move || (0..items).try_for_each(|number| sender.send(Box::new(number))));
        assert_eq!(receiver.iter().count() as u64, items);
        let [edge, bare] = [summary.seconds, start.elapsed().as_secs_f64()].map(|seconds| seconds * 1e6 / items as f64);
        println!("capacity {capacity}: an edge takes {edge:.2} µs an item, a bare channel {bare:.2} µs");
    }
    Ok(())
}
