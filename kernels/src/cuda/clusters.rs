//! Persistent kernels in clusters of four thread blocks, on a GPU that cannot group all its processors so.
//!
//! An H100 or H200 runs such clusters on 120 of its 132 processors. A second launch, which starts once the first has its
//! places, puts clusters of two on the others. Another stream may take those first, so clusters claim their jobs from a
//! counter, and a late one finds none.

use std::mem::zeroed;

use cudarc::driver::sys::{self, CUlaunchAttributeID as Attribute};

use super::{Argument, Grid, Queue};
use crate::{Dtype, Result, Tensor};

fn attribute(id: Attribute, set: impl FnOnce(&mut sys::CUlaunchAttributeValue)) -> sys::CUlaunchAttribute {
    // SAFETY: the union holds plain numbers.
    let mut value = unsafe { zeroed() };
    set(&mut value);
    sys::CUlaunchAttribute { id, pad: [0; 4], value }
}

fn cluster_of(blocks: u32) -> sys::CUlaunchAttribute {
    attribute(Attribute::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, |value| {
        (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (blocks, 1, 1);
    })
}

impl Queue {
    /// Runs a kernel whose blocks take a processor each. After `args` it gets a counter at zero and the number of clusters
    /// of four. Every block must start with `griddepcontrol.launch_dependents`, and one must end with `griddepcontrol.wait`.
    ///
    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch).
    pub(crate) unsafe fn launch_in_clusters(
        &self,
        function: sys::CUfunction,
        Grid { blocks: [processors, _], threads, shared }: Grid,
        args: &[&dyn Argument],
    ) -> Result<()> {
        let stream = self.bound()?;
        let config = |blocks: usize, attributes: &[sys::CUlaunchAttribute]| sys::CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared as u32,
            hStream: stream,
            attrs: attributes.as_ptr().cast_mut(),
            numAttrs: attributes.len() as u32,
        };
        let of_four = [cluster_of(4)];
        let of_two = [
            cluster_of(2),
            attribute(Attribute::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, |value| {
                value.programmaticStreamSerializationAllowed = 1;
            }),
        ];
        let mut fours = 0;
        let counter = Tensor::over(self.workspace().clone(), 0, 1, 1, Dtype::U32);
        // SAFETY: the attributes outlive the call, and the workspace is this stream's own.
        unsafe {
            sys::cuOccupancyMaxActiveClusters(&mut fours, function, &config(4, &of_four)).result()?;
            sys::cuMemsetD32Async(counter.address() as u64, 0, 1, stream).result()?;
        }
        let fours = (fours as usize).min(processors / 4);
        // With no first launch, the second must wait for what came before it.
        let of_two = if fours > 0 { &of_two } else { &of_two[..1] };
        let launches = [(4 * fours, &of_four[..]), ((processors - 4 * fours) / 2 * 2, of_two)];
        self.with_parameters(&[args, &[&counter, &fours]].concat(), |parameters| {
            launches.iter().filter(|(blocks, _)| *blocks > 0).try_for_each(|&(blocks, attributes)| {
                let config = config(blocks, attributes);
                // SAFETY: the driver copies the parameters before it returns; the caller vouches for the rest.
                unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()) }
                    .result()
            })
        })
    }
}
