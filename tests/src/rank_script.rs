//! One rank's part of a [script](crate::script), for a rank that cannot see the others' buffers.
//!
//! Every rank draws the inputs of all from one seed, and so can check its own results.

use rankfold::{Communicator, Op, Result, RmsNorm};

use crate::data::Float;
use crate::guarded::{Guarded, Side};
use crate::reference::{self, NormInputs, assert_same};
use crate::script::{Collective, Step};
use crate::{norm_call, with_type};

/// What the inputs are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// From ±1 to ±3. Up to four ranks then get the same result in any order.
    Integers,
    /// From ±0.5 to ±2, with all bits in use.
    Random,
}

/// One rank's buffers for some steps. An all-gather or a broadcast copies the step's `dtype`, and a
/// norm has no options.
pub struct RankScript {
    parts: Vec<(Step, Box<dyn Part>)>,
}

impl RankScript {
    /// For a group on one machine, with random inputs.
    pub fn new(comm: &Communicator, steps: &[Step]) -> Self {
        Self::across(1, comm, steps)
    }

    /// For a group on that many machines.
    pub fn across(machines: usize, comm: &Communicator, steps: &[Step]) -> Self {
        let part = |&step: &Step| {
            let part: Box<dyn Part> = match step.collective {
                Collective::Exchange(exchange) => exchange.part(comm, step),
                _ => with_type!(step.dtype, T => Box::new(Buffers::<T>::new(comm, step, machines))),
            };
            (step, part)
        };
        let mut script = Self { parts: steps.iter().map(part).collect() };
        script.refresh(Data::Random, 0);
        script
    }

    /// Gives every call new inputs. All ranks need the same arguments.
    pub fn refresh(&mut self, data: Data, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        self.parts.iter_mut().for_each(|(_, part)| part.refresh(data, &mut rng));
    }

    /// Makes the calls, with no wait.
    pub fn enqueue(&mut self, comm: &mut Communicator) -> Result<()> {
        self.parts.iter_mut().try_for_each(|(_, part)| part.enqueue(comm))
    }

    /// Makes one of them.
    pub fn enqueue_call(&mut self, comm: &mut Communicator, number: usize) -> Result<()> {
        self.parts[number].1.enqueue(comm)
    }

    /// Makes the calls, and waits for them.
    pub fn call(&mut self, comm: &mut Communicator) -> Result<()> {
        self.enqueue(comm)?;
        comm.queue().synchronize()
    }

    /// Waits, and compares every result with the reference. It gives a checksum of each.
    pub fn check(&self) -> Vec<u32> {
        (0..self.parts.len()).map(|number| self.check_call(number)).collect()
    }

    /// The same for one call.
    pub fn check_call(&self, number: usize) -> u32 {
        let (step, part) = &self.parts[number];
        part.check(&format!("call {number}, {step:?}"))
    }

    /// Waits, checks the guards and the inputs, and says whether every output is all ones.
    pub fn is_poisoned(&self) -> bool {
        (0..self.parts.len()).all(|number| self.call_is_poisoned(number))
    }

    /// The same for one call.
    pub fn call_is_poisoned(&self, number: usize) -> bool {
        self.parts[number].1.is_poisoned()
    }

    /// Whether that call writes anything.
    pub fn call_has_output(&self, number: usize) -> bool {
        self.parts[number].1.has_output()
    }
}

pub(crate) trait Part {
    fn refresh(&mut self, data: Data, rng: &mut fastrand::Rng);
    fn enqueue(&mut self, comm: &mut Communicator) -> Result<()>;
    fn check(&self, what: &str) -> u32;
    fn is_poisoned(&self) -> bool;
    fn has_output(&self) -> bool;
}

struct Buffers<T> {
    step: Step,
    rank: usize,
    world: usize,
    machines: usize,
    data: Data,
    /// The residual and the weight are empty unless it is a norm.
    given: NormInputs<T>,
    /// Absent if in place.
    input: Option<Guarded<T>>,
    output: Guarded<T>,
    residual: Guarded<T>,
    new_residual: Guarded<T>,
    weight: Guarded<T>,
}

/// The lengths of a step's input and output, and of a norm's row.
fn lens(step: Step, world: usize) -> (usize, usize, usize) {
    match step.collective {
        Collective::AllReduce | Collective::Broadcast { .. } => (step.len, step.len, 0),
        Collective::Norm(norm) => (step.len * norm.hidden, step.len * norm.hidden, norm.hidden),
        Collective::ReduceScatter => (world * step.len, step.len, 0),
        Collective::AllGather { .. } => (step.len, world * step.len, 0),
        Collective::Barrier => (0, 0, 0),
        Collective::Exchange(_) => unreachable!("it has buffers of its own"),
    }
}

impl<T: Float> Buffers<T> {
    fn new(comm: &Communicator, step: Step, machines: usize) -> Self {
        let (input_len, output_len, hidden) = lens(step, comm.world_size());
        let output_len = if step.in_place { input_len.max(output_len) } else { output_len };
        let plain = |len| Guarded::at(comm.queue(), len, 0);
        Self {
            step,
            rank: comm.rank(),
            world: comm.world_size(),
            machines,
            data: Data::Random,
            given: NormInputs::new(Vec::new(), Vec::new(), Vec::new()),
            input: (!step.in_place).then(|| Guarded::of_step(comm, step, input_len, Side::Input)),
            output: Guarded::of_step(comm, step, output_len, Side::Output),
            residual: plain(step.len * hidden),
            new_residual: plain(step.len * hidden),
            weight: plain(hidden),
        }
    }

    fn own_part(&self) -> std::ops::Range<usize> {
        self.rank * self.step.len..(self.rank + 1) * self.step.len
    }

    /// Checks the elements of a reduction from `start` on.
    fn check_reduced(&self, output: &[T], start: usize, what: &str) {
        let (method, inputs) = (self.step.method, &self.given.inputs);
        let is_lossy = method.lossy_codec().is_some();
        // For an average, NCCL multiplies each term by a rounded reciprocal.
        let is_rounded = is_lossy || (method.op == Op::Average && !self.machines.is_power_of_two());
        let is_order_free =
            matches!(method.op, Op::Min | Op::Max) || (self.data == Data::Integers && !is_rounded);
        if self.machines == 1 || is_order_free {
            let whole = reference::all_reduce(method, inputs);
            return assert_same(output, &whole[start..][..output.len()], what);
        }
        // A codec acts within each machine, where its reference is exact.
        let of_machine = |inputs| reference::all_reduce(method, inputs);
        let terms = match is_lossy {
            true => inputs.chunks(self.world / self.machines).map(of_machine).collect(),
            false => inputs.clone(),
        };
        let (wide, count) = (|value: T| f64::from(value.widen()), terms.len() as f64);
        let divisor = if method.op == Op::Average { count } else { 1.0 };
        for (i, &got) in output.iter().enumerate() {
            let column = || terms.iter().map(|term| wide(term[start + i]));
            let (exact, magnitude) = match method.op {
                Op::Product => (column().product(), column().product::<f64>().abs()),
                _ => {
                    (column().sum::<f64>() / divisor, column().map(f64::abs).sum::<f64>() / divisor)
                }
            };
            // In any order a term passes `count - 1` operations and two divisions at most. Each
            // rounds by `u` of the magnitude or by a subnormal, and one more covers the higher
            // orders.
            let bound = (count + 2.0) * (T::ROUNDOFF * magnitude + wide(T::with_bits(1)));
            assert!(
                (wide(got) - exact).abs() <= bound,
                "{what}: element {i} is {got:?}, not {exact}"
            );
        }
    }

    fn check_input(&self, what: &str) {
        if let Some(input) = &self.input {
            assert_same(
                &input.read(),
                &self.given.inputs[self.rank],
                &format!("{what}, the input"),
            );
        }
    }
}

impl<T: Float> Part for Buffers<T> {
    fn refresh(&mut self, data: Data, rng: &mut fastrand::Rng) {
        let (input_len, _, hidden) = lens(self.step, self.world);
        // The reference of a norm needs the exact sum.
        let data = if hidden > 0 && self.machines > 1 { Data::Integers } else { data };
        let mut value = || {
            let magnitude = match data {
                Data::Integers => f32::from(rng.u8(1..=3)),
                Data::Random => 0.5 + 1.5 * rng.f32(),
            };
            T::narrow(if rng.bool() { magnitude } else { -magnitude })
        };
        let mut values = |len| (0..len).map(|_| value()).collect::<Vec<_>>();
        let inputs = (0..self.world).map(|_| values(input_len)).collect();
        let given = NormInputs::new(inputs, values(self.step.len * hidden), values(hidden));
        (self.data, self.given) = (data, NormInputs { method: self.step.method, ..given });

        let (own, part) = (&self.given.inputs[self.rank], self.own_part());
        match (&mut self.input, self.step.collective) {
            (Some(input), _) => input.write(own),
            (None, Collective::AllGather { .. }) => {
                self.output.view_mut().slice(part).unwrap().write(own).unwrap();
            }
            (None, _) => self.output.write(own),
        }
        self.residual.write(&self.given.residual);
        self.weight.write(&self.given.weight);
    }

    fn enqueue(&mut self, comm: &mut Communicator) -> Result<()> {
        let (input, output) = (self.input.as_ref().map(Guarded::view), self.output.view_mut());
        let method = self.step.method;
        match (self.step.collective, input) {
            (Collective::AllReduce, Some(input)) => comm.all_reduce(input, output, method),
            (Collective::AllReduce, None) => comm.all_reduce_in_place(output, method),
            (Collective::ReduceScatter, Some(input)) => {
                comm.reduce_scatter(input, output, method.op)
            }
            (Collective::ReduceScatter, None) => comm.reduce_scatter_in_place(output, method.op),
            (Collective::AllGather { .. }, Some(input)) => comm.all_gather(input, output),
            (Collective::AllGather { .. }, None) => comm.all_gather_in_place(output),
            (Collective::Broadcast { root, .. }, Some(input)) => {
                comm.broadcast((input, output), root)
            }
            (Collective::Broadcast { root, .. }, None) => comm.broadcast(output, root),
            (Collective::Barrier | Collective::Exchange(_), _) => comm.barrier(),
            (Collective::Norm(norm), _) => norm_call::enqueue(
                comm,
                (norm.form, method),
                (input, output),
                (self.residual.view(), self.new_residual.view_mut()).into(),
                &RmsNorm::new(norm.hidden, self.weight.view(), self.given.epsilon),
            ),
        }
    }

    fn check(&self, what: &str) -> u32 {
        let what = &format!("{what}, {:?}, rank {} of {}", self.data, self.rank, self.world);
        let (mut output, inputs) = (self.output.read(), &self.given.inputs);
        match self.step.collective {
            Collective::AllReduce => self.check_reduced(&output, 0, what),
            Collective::ReduceScatter => {
                if self.step.in_place {
                    let (mut kept, mut given) = (output, inputs[self.rank].clone());
                    output = kept.drain(self.own_part()).collect();
                    given.drain(self.own_part());
                    assert_same(&kept, &given, &format!("{what}, the other parts"));
                }
                self.check_reduced(&output, self.own_part().start, what);
            }
            Collective::AllGather { .. } => assert_same(&output, &inputs.concat(), what),
            Collective::Broadcast { root, .. } => assert_same(&output, &inputs[root], what),
            Collective::Barrier | Collective::Exchange(_) => {}
            Collective::Norm(_) => {
                let outputs = std::slice::from_ref(&output);
                reference::assert_normed(&self.given, &[self.new_residual.read()], outputs, what);
            }
        }
        self.check_input(what);
        crc32fast::hash(bytemuck::cast_slice(&output))
    }

    fn has_output(&self) -> bool {
        self.step.len > 0
    }

    fn is_poisoned(&self) -> bool {
        self.check_input(&format!("{:?}", self.step));
        let (_, len, hidden) = lens(self.step, self.world);
        let is_part =
            self.step.in_place && matches!(self.step.collective, Collective::ReduceScatter);
        self.output.is_poisoned(if is_part { self.own_part() } else { 0..len })
            && self.new_residual.is_poisoned(0..self.step.len * hidden)
    }
}
