//! The kinds of node that a program knows.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::file::report::{KeyPath, Report};
use crate::file::schema;
use crate::{
    Artifact, Context, Declaration, Description, DeviceName, Needs, Node, NodeResult, Parameter, Port, Worker,
};

/// [`Node`] without its types.
pub(crate) trait AnyNode: Send + Sync {
    fn needs(&mut self, needs: &mut Needs) -> NodeResult;
    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description>;
    fn settings(&self) -> NodeResult<(Value, Option<Vec<DeviceName>>)>;
    fn plan(&mut self) -> NodeResult;
    fn identity(&self) -> NodeResult<Value>;
    fn only_watches(&self) -> bool;
    fn advice(&self) -> String;
    fn has_results(&self) -> bool;
    fn warm_up(&self, replica: usize) -> NodeResult;
    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>>;
}

impl<N: Node> AnyNode for N {
    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        Node::needs(self, needs)
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        Node::describe(self, inputs)
    }

    fn settings(&self) -> NodeResult<(Value, Option<Vec<DeviceName>>)> {
        Ok((crate::to_json(self.params())?, self.devices()))
    }

    fn identity(&self) -> NodeResult<Value> {
        Node::identity(self)
    }

    fn only_watches(&self) -> bool {
        Node::only_watches(self)
    }

    fn advice(&self) -> String {
        Node::advice(self)
    }

    fn has_results(&self) -> bool {
        Node::has_results(self)
    }

    fn plan(&mut self) -> NodeResult {
        Node::plan(self)
    }

    fn warm_up(&self, replica: usize) -> NodeResult {
        Node::warm_up(self, replica)
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Node::worker(self, replica)
    }
}

/// Makes a node from parameters that were checked.
pub(crate) type Constructor = Arc<dyn Fn(Context) -> NodeResult<Box<dyn AnyNode>> + Send + Sync>;

/// [`Node::annotate`].
pub(crate) type Annotate = fn(&Path, &Value) -> NodeResult;

/// A node's constructor, and its ports if its parameters name them.
type Parsed = (Constructor, Option<[Vec<Port>; 2]>);

/// A registered kind of node.
pub struct Kind {
    /// Its name and ports.
    pub declaration: Declaration,
    /// Its parameters.
    pub parameters: Vec<Parameter>,
    /// What it leaves for later stages.
    pub writes: &'static [Artifact],
    /// The parameters that may name such an artifact, each with the type that it takes.
    pub reads: &'static [(&'static str, &'static str)],
    /// Whether a replica may be split over a list of devices.
    pub splits: bool,
    pub(crate) annotate: Annotate,
    pub(crate) schema: Value,
    pub(crate) advice: &'static str,
    pub(crate) parse: fn(&Value, &KeyPath, &mut Report) -> Option<Parsed>,
}

/// The kinds that pipeline files may name.
#[derive(Default)]
pub struct Registry(Vec<Kind>);

impl Registry {
    /// Adds a kind, in place of any other of its name.
    pub fn with<N: Node>(mut self) -> Self {
        let declaration = N::declare();
        self.0.retain(|kind| kind.declaration.kind != declaration.kind);
        let parameters = schema::parameters::<N::Params>();
        let schema = schema::of::<N::Params>();
        self.0.push(Kind {
            declaration,
            parameters,
            schema,
            writes: N::WRITES,
            reads: N::READS,
            splits: N::SPLITS,
            annotate: N::annotate,
            advice: N::ADVICE,
            parse: parse::<N>,
        });
        self
    }

    /// The kinds, in the order they were added.
    pub fn kinds(&self) -> &[Kind] {
        &self.0
    }

    /// The kind of a name, or a message that suggests the nearest.
    pub fn find(&self, name: &str) -> Result<&Kind, String> {
        let names = self.0.iter().map(|kind| kind.declaration.kind);
        self.0.iter().find(|kind| kind.declaration.kind == name).ok_or_else(|| schema::unknown("kind", name, names))
    }
}

fn parse<N: Node>(value: &Value, path: &KeyPath, report: &mut Report) -> Option<Parsed> {
    let params: N::Params = schema::parse(value, path, report)?;
    N::check(&params).into_iter().for_each(|(key, message)| report.add(path.key(key), message));
    let ports = N::ports(&params);
    Some((Arc::new(move |context| Ok(Box::new(N::new(params.clone(), context)?))), ports))
}
