//! The `pack` node.

use dflash_engine::{
    Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Outputs, Placement, Port, Work, Worker,
};
use dflash_kernels::{Device, DeviceCopier};
use dflash_models::drafter::{AnchoredRow, Pass, draw_anchors};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::devices;
use crate::items::{Blocks, BlocksInfo, Features, FeaturesInfo, Row, RowsInfo, need};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Params {
    /// Slots in a block, the anchor included. By default that of the drafter's init, or 16.
    #[schemars(range(min = 2, max = 32))]
    block_size: Option<usize>,
    /// Anchors per row, at most.
    #[schemars(range(min = 1, max = 1_048_576))]
    anchors: usize,
    /// The most slots that go through the drafter at once, which bounds its memory. It changes no loss but that of LiLiCorr's head, or over a shortlist.
    #[schemars(range(min = 32, max = 262_144))]
    pass_slots: usize,
}

impl Default for Params {
    fn default() -> Self {
        Self { block_size: None, anchors: 512, pass_slots: 8192 }
    }
}

/// The `pack` node.
pub struct Pack {
    params: Params,
    context: Context,
    /// Where features wait. With none they stay where they are.
    destinations: Vec<Device>,
    origins: Vec<Device>,
    blocks: BlocksInfo,
    most_bytes: usize,
}

impl Pack {
    /// The buffers that a replica takes at the start, since pinned and GPU memory are slow to get.
    fn buffers(&self, destination: &Device) -> usize {
        let copies = self.origins.iter().any(|origin| !origin.shares_memory_with(destination));
        if copies { devices::buffers_for(&self.context.outlets, self.most_bytes, self.destinations.len()) } else { 0 }
    }
}

impl Node for Pack {
    type Params = Params;

    const ADVICE: &'static str =
        "list its device twice for two replicas, or leave its devices out so that it copies nothing";

    fn declare() -> Declaration {
        Declaration {
            kind: "pack",
            about: "Draws anchors and lays out blocks. Bound to a device, it also copies the features there, where they queue.",
            inputs: vec![Port::of::<Features>("features")],
            outputs: vec![Port::of::<Blocks>("blocks")],
            placement: Placement::Replicas,
        }
    }

    fn new(params: Params, context: Context) -> NodeResult<Self> {
        let stays = context.devices.iter().all(|&device| device == DeviceName::Auto);
        let destinations = if stays { Vec::new() } else { devices::open_devices(&context)? };
        Ok(Self {
            context,
            destinations,
            origins: vec![],
            blocks: BlocksInfo { block_size: 0, most_blocks: 0, anchors: params.anchors },
            params,
            most_bytes: 0,
        })
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        self.params.block_size.iter().try_for_each(|size| needs.require(need::BLOCK_SIZE, size))?;
        let mut usual = needs.take_all::<(String, usize)>(need::USUAL_BLOCK_SIZE)?;
        usual.dedup_by_key(|(_, size)| *size);
        let size = match (needs.take(need::BLOCK_SIZE)?, &usual[..]) {
            (Some(size), _) | (None, &[(_, size)]) => size,
            (None, []) => 16,
            (None, [(one, first), (other, second), ..]) => {
                return Err(format!(
                    "the init of {one} has blocks of {first}, and that of {other} of {second}; set block_size"
                )
                .into());
            }
        };
        self.blocks.block_size = *self.params.block_size.insert(size);
        let may_stay_on_card = self.destinations.is_empty() || self.destinations.iter().any(Device::is_gpu);
        if may_stay_on_card { needs.add(need::OUTLETS, &self.context.outlets) } else { Ok(()) }
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        let rows = inputs[0].get::<RowsInfo>()?;
        let features = inputs[0].get::<FeaturesInfo>()?;
        let Params { anchors, pass_slots, .. } = self.params;
        self.blocks.most_blocks =
            (pass_slots / self.blocks.block_size).min(rows.most_rows * anchors).min(rows.most_tokens);
        (self.origins, self.most_bytes) = (features.devices.clone(), features.most_bytes);
        let devices = if self.destinations.is_empty() { &self.origins } else { &self.destinations }.clone();
        Ok(inputs[0].clone().with(self.blocks).with(FeaturesInfo { devices, ..features.clone() }))
    }

    fn params(&self) -> &Params {
        &self.params
    }

    fn identity(&self) -> NodeResult<serde_json::Value> {
        crate::identity(&self.params, &["pass_slots"], [])
    }

    fn plan(&mut self) -> NodeResult {
        self.destinations
            .iter()
            .for_each(|device| device.reserve("features in flight", self.buffers(device) * self.most_bytes));
        Ok(())
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        let copier = self.destinations.get(replica).map(|destination| {
            let mut copier = DeviceCopier::new(destination, &self.origins);
            copier.stock(self.buffers(destination), self.most_bytes).map(|()| copier)
        });
        Ok(Box::new(Replica { pack: self, copier: copier.transpose()? }))
    }
}

struct Replica<'a> {
    pack: &'a Pack,
    copier: Option<DeviceCopier>,
}

impl Replica<'_> {
    fn anchored<'r>(&self, row: &'r Row) -> AnchoredRow<'r> {
        let anchors =
            draw_anchors(&row.tokens.mask, self.pack.params.anchors, [self.pack.context.seed, row.epoch, row.number]);
        AnchoredRow { ids: &row.tokens.ids, mask: &row.tokens.mask, anchors }
    }
}

impl Worker for Replica<'_> {
    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        let BlocksInfo { block_size, most_blocks, .. } = self.pack.blocks;
        let mut outputs = Outputs::default();
        for Features { rows, values } in work.items(0) {
            let features = self.copier.as_mut().map_or(Ok(values.clone()), |copier| copier.copy(values))?;
            let rows: Vec<_> = rows.0.iter().map(|row| self.anchored(row)).collect();
            outputs.push(0, Blocks { features, passes: Pass::lay_out(&rows, block_size, most_blocks) });
        }
        Ok(outputs)
    }
}
