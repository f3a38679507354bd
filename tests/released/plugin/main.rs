//! dflash-flow with a `feature-meter` node, which writes the features' largest magnitude to `metrics.jsonl`.

mod peak;

use dflash_flow::engine::*;
use dflash_flow::kernels::{Courier, Device, Stream};
use dflash_flow::nodes::items::{Features, FeaturesInfo};

/// The context, and the devices that the features come from.
struct FeatureMeter(Context, Vec<Device>);

impl Node for FeatureMeter {
    type Params = NoParams;

    fn declare() -> Declaration {
        let (kind, about) = ("feature-meter", "Records the largest magnitude among each step's features.");
        let inputs = vec![Port::of::<Features>("features")];
        Declaration { kind, about, inputs, outputs: vec![], placement: Placement::Replicas }
    }

    fn new(_: NoParams, context: Context) -> NodeResult<Self> {
        Ok(Self(context, Vec::new()))
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.1.clone_from(&inputs[0].get::<FeaturesInfo>()?.devices);
        Ok(Description::default())
    }

    fn params(&self) -> &NoParams {
        &NoParams {}
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let device = &dflash_flow::nodes::open_devices(&self.0)?[replica];
        Ok(Box::new(Running(&self.0, device.stream()?, Courier::new(device, &self.1), 0.0)))
    }
}

struct Running<'a>(&'a Context, Stream, Courier, f32);

impl Worker for Running<'_> {
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        for Features { values, .. } in work.items(0) {
            self.3 = self.3.max(peak::of(&self.2.deliver(values, &self.1)?, &self.1)?);
        }
        Ok(Outputs::default())
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        self.0.record_metrics(mark.step, &serde_json::json!({"peak": std::mem::take(&mut self.3)}))
    }
}

fn main() -> std::process::ExitCode {
    dflash_flow::main(&dflash_flow::nodes::registry().with::<FeatureMeter>())
}
