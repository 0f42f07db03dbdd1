//! `rankfold allreduce`: one all-reduce, from a file to a file.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use rankfold_kernels::protocol::device_comm::MAX_WORLD;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::choices::{
    self, AlgorithmChoice, CodecChoice, DeviceChoice, Fp8Choice, LinkChoice, OpChoice,
};
use super::options::TuningOption;
use super::output::Output;
use super::tensors::{self, Named, Tensors};
use super::{describe, quality, say};
use rankfold::{
    Buffer, Codec, Communicator, Element, F8E4M3, F8E5M2, Fp8Scaling, Number, Op, Reduction,
    RmsNorm, bf16, f16,
};

#[derive(Args)]
pub(super) struct Options {
    /// A file with the tensor `input` [ranks, ...] for 1 to 64 ranks, of F32, F16 or BF16, or for a
    /// plain all-reduce also of I8, U8, I32, U32, I64, U64, F64, F8_E4M3 or F8_E5M2
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,
    /// Gets the tensor `output`, of the same shape, holding each rank's result
    #[arg(long, value_name = "OUT.safetensors")]
    out: PathBuf,
    /// Where the ranks run; `auto` takes the GPUs if there are enough for them
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceChoice,
    /// How the data moves; ring and tree round more than once, and the others give the same bits
    #[arg(long, value_enum, default_value = "auto")]
    algorithm: AlgorithmChoice,
    /// How the ranks' values are combined
    #[arg(long, value_enum, default_value = "sum")]
    op: OpChoice,
    /// Send the data in this codec, and print its noise and its bytes beside the exact result's
    #[arg(long, value_enum)]
    codec: Option<CodecChoice>,
    /// Force the link; otherwise it is `peer` where that works
    #[arg(long, value_enum)]
    link: Option<LinkChoice>,
    /// Also add `residual` [rows, hidden] and apply RMSNorm with `weight` [hidden], both of the
    /// input's type; OUT then holds `output` and `residual`, each [ranks, rows, hidden]
    #[arg(long)]
    norm: bool,
    /// The norm's epsilon
    #[arg(long, requires = "norm", default_value = "1e-5", allow_hyphen_values = true)]
    eps: f32,
    /// Also write the norm's output in FP8, with a scale for each token or each 128 values: `codes` (E4M3
    /// as U8, of the output's shape), and `scales` (F32, [ranks, rows] or [ranks, rows, hidden / 128])
    #[arg(long, value_enum, requires = "norm")]
    fp8: Option<Fp8Choice>,
    #[command(flatten)]
    tuning: TuningOption,
}

/// Runs a job in one element type, and returns the named results.
type Runner = fn(&Job<'_>, &mut [Communicator]) -> Result<Vec<Named>>;

/// The file's tensors, checked.
struct Job<'a> {
    input: TensorView<'a>,
    world: usize,
    op: Op,
    reduction: Reduction,
    codec: Option<Codec>,
    norm: Option<Norm<'a>>,
    runner: Runner,
}

struct Norm<'a> {
    residual: TensorView<'a>,
    weight: TensorView<'a>,
    epsilon: f32,
    fp8: Option<Fp8Scaling>,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let names: &[_] = if options.norm { &["input", "residual", "weight"] } else { &["input"] };
    let file = Tensors::read(&options.input, names)?;
    let job = Job::read(&file, options)
        .with_context(|| format!("cannot use {}", options.input.display()))?;
    let builder = choices::builder(options.link).tuning(options.tuning.load()?);
    let output = Output::prepare(&options.out)?;

    let devices = options.device.for_ranks(job.world)?;
    let mut ranks = builder.for_devices(&devices)?;
    let results = (job.runner)(&job, &mut ranks)?;
    let (dtype, shape) = (job.input.dtype(), job.input.shape());
    output.commit(&tensors::serialize(&results)?)?;
    let (op, world, place, link) = (job.op, job.world, describe(&devices), ranks[0].link());
    eprintln!(
        "took the {op} of {dtype} {shape:?} over {world} ranks on {place}, through {link} memory"
    );
    Ok(())
}

impl<'a> Job<'a> {
    fn read(file: &'a Tensors, options: &Options) -> Result<Self> {
        let input = file.named("input")?;
        let world = match *input.shape() {
            [world @ 1..=MAX_WORLD, ..] => world,
            ref shape => {
                bail!("`input` has shape {shape:?}, but needs [ranks, ...] with 1 to 64 ranks")
            }
        };
        let has_options = options.norm || options.codec.is_some();
        let runner = match input.dtype() {
            Dtype::F32 => reduce::<f32>,
            Dtype::F16 => reduce::<f16>,
            Dtype::BF16 => reduce::<bf16>,
            other if has_options => {
                bail!("`input` is {other}, but must be F32, F16 or BF16 for a norm or a codec")
            }
            Dtype::I8 => reduce_plainly::<i8>,
            Dtype::U8 => reduce_plainly::<u8>,
            Dtype::I32 => reduce_plainly::<i32>,
            Dtype::U32 => reduce_plainly::<u32>,
            Dtype::I64 => reduce_plainly::<i64>,
            Dtype::U64 => reduce_plainly::<u64>,
            Dtype::F64 => reduce_plainly::<f64>,
            Dtype::F8_E4M3 => reduce_plainly::<F8E4M3>,
            Dtype::F8_E5M2 => reduce_plainly::<F8E5M2>,
            other => bail!(
                "`input` is {other}, but must be F32, F16, BF16, F64, F8_E4M3, F8_E5M2, or an integer of 8, 32 or 64 bits"
            ),
        };
        let (op, codec) = (Op::from(options.op), options.codec.map(Codec::from));
        let reduction =
            codec.into_iter().fold(op.using(options.algorithm.into()), Reduction::encoded);
        let norm = options.norm.then(|| Norm::read(file, &input, options)).transpose()?;
        Ok(Self { input, world, op, reduction, codec, norm, runner })
    }

    /// All ranks' buffers, as a tensor of the input's type and shape.
    fn result<T: Number>(&self, name: &'static str, buffers: &[Buffer<T>]) -> Result<Named> {
        let (dtype, shape) = (self.input.dtype(), self.input.shape().to_vec());
        Ok(Named { name, dtype, shape, bytes: download(buffers)? })
    }
}

impl<'a> Norm<'a> {
    fn read(file: &'a Tensors, input: &TensorView<'_>, options: &Options) -> Result<Self> {
        let &[_, rows, hidden] = input.shape() else {
            bail!(
                "`input` has shape {:?}, but the norm needs [ranks, rows, hidden]",
                input.shape()
            );
        };
        let matching = |name, shape: &[usize]| {
            let tensor = file.named(name)?;
            let (actual, expected) = ((tensor.dtype(), tensor.shape()), (input.dtype(), shape));
            if actual != expected {
                bail!(
                    "`{name}` is {} {:?}, but must be {} {shape:?}",
                    actual.0,
                    actual.1,
                    expected.0
                );
            }
            Ok(tensor)
        };
        Ok(Self {
            residual: matching("residual", &[rows, hidden])?,
            weight: matching("weight", &[hidden])?,
            epsilon: options.eps,
            fp8: options.fp8.map(Into::into),
        })
    }
}

fn reduce<T: Element + Into<f64>>(job: &Job<'_>, ranks: &mut [Communicator]) -> Result<Vec<Named>> {
    let (input, reduction) = (tensors::elements::<T>(&job.input), job.reduction);
    let len = input.len() / job.world;
    let of_rank = |rank| &input[rank * len..][..len];
    let mut all_reduce = |reduction| all_reduce(ranks, &input, reduction);
    let mut coded = None;
    if let Some(codec) = job.codec {
        let values = coded.insert(all_reduce(reduction)?)[0].to_vec()?;
        let exact = all_reduce(job.op.into())?[0].to_vec()?;
        say(quality::table(&input, (job.op, job.world), &exact, codec, &values).trim_end())?;
    }
    if let Some(norm) = &job.norm {
        return reduce_and_normalise(job, norm, upload(ranks, of_rank)?, ranks);
    }
    let values = coded.map_or_else(|| all_reduce(reduction), Ok)?;
    Ok(vec![job.result("output", &values)?])
}

fn reduce_and_normalise<T: Element>(
    job: &Job<'_>,
    Norm { residual, weight, epsilon, fp8 }: &Norm<'_>,
    mut values: Vec<Buffer<T>>,
    ranks: &mut [Communicator],
) -> Result<Vec<Named>> {
    let (rows, hidden) = (residual.shape()[0], residual.shape()[1]);
    let [residual, weight] = [residual, weight].map(tensors::elements::<T>);
    let (mut residuals, weights) = (upload(ranks, |_| &residual)?, upload(ranks, |_| &weight)?);
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    if let Some(scaling) = fp8 {
        for queue in ranks.iter().map(Communicator::queue) {
            queue.load_fusions()?;
            codes.push(queue.zeros(residual.len())?);
            scales.push(queue.zeros(scaling.scales_len(rows, hidden))?);
        }
    }
    for (rank, comm) in ranks.iter_mut().enumerate() {
        let mut norm = RmsNorm::new(hidden, &weights[rank], *epsilon);
        if let Some(scaling) = *fp8 {
            norm = norm.fp8(&mut codes[rank], &mut scales[rank], scaling);
        }
        comm.all_reduce_rms_norm(&mut values[rank], &mut residuals[rank], &norm, job.reduction)?;
    }

    let mut results = vec![job.result("output", &values)?, job.result("residual", &residuals)?];
    if let Some(scaling) = *fp8 {
        let groups = (scaling != Fp8Scaling::PerToken).then(|| scaling.scales_len(1, hidden));
        let shape = [job.world, rows].into_iter().chain(groups).collect();
        results.push(Named { dtype: Dtype::U8, ..job.result("codes", &codes)? });
        results.push(Named { dtype: Dtype::F32, shape, ..job.result("scales", &scales)? });
    }
    Ok(results)
}

fn reduce_plainly<T: Number>(job: &Job<'_>, ranks: &mut [Communicator]) -> Result<Vec<Named>> {
    let values = all_reduce(ranks, &tensors::elements::<T>(&job.input), job.reduction)?;
    Ok(vec![job.result("output", &values)?])
}

/// `input` has an equal part for each rank.
fn all_reduce<T: Number>(
    ranks: &mut [Communicator],
    input: &[T],
    reduction: Reduction,
) -> rankfold::Result<Vec<Buffer<T>>> {
    let len = input.len() / ranks.len();
    let mut values = upload(ranks, |rank| &input[rank * len..][..len])?;
    ranks
        .iter_mut()
        .zip(&mut values)
        .try_for_each(|(comm, values)| comm.all_reduce_in_place(values, reduction))?;
    Ok(values)
}

fn upload<'v, T: Number>(
    ranks: &[Communicator],
    of_rank: impl Fn(usize) -> &'v [T],
) -> rankfold::Result<Vec<Buffer<T>>> {
    ranks.iter().map(|comm| comm.queue().upload(of_rank(comm.rank()))).collect()
}

/// The bytes of all ranks' buffers, one after the other.
fn download<T: Number>(buffers: &[Buffer<T>]) -> rankfold::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for buffer in buffers {
        bytes.extend_from_slice(bytemuck::cast_slice(&buffer.to_vec()?));
    }
    Ok(bytes)
}
