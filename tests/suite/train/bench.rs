//! A queue, values to feed it, and lists of guarded tensors.

use bytemuck::Pod;
use proptest::prelude::*;
use proptest::sample::select;
use rankfold::train::BucketPlan;
use rankfold::{Device, Emulator, Queue};
use rankfold_tests::backend::Backend;
use rankfold_tests::data::{Float, Type, awkward, normal, within};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::property;
use rankfold_tests::reference::train::{WILD, is_wild};

/// The most elements that a block takes at once.
pub const TILE: usize = 2048;

/// A queue, and a source of data and of misalignment.
pub struct Bench {
    pub queue: Queue,
    pub rng: fastrand::Rng,
}

/// What a buffer is filled with.
#[derive(Clone, Copy, Debug)]
pub enum Fill {
    Normal,
    /// With zeros of both signs, subnormals, NaNs and arbitrary bit patterns.
    Awkward,
    /// The same without wild values.
    Tame,
    /// All below one peak, which is anything from a subnormal to just short of wild.
    Peaked,
    /// Halves from -127 to 127, so many are equal or lie between two codes.
    Halves,
    /// Of both signs, with magnitudes that differ only in their lowest bits.
    Close,
    Equal,
    /// Of both signs.
    Zeros,
    /// Normal, but for one.
    OneWild,
}

/// Where tensors lie in a bucket.
#[derive(Clone, Debug)]
pub struct Layout {
    pub lens: Vec<usize>,
    pub offsets: Vec<usize>,
    pub bucket_len: usize,
}

/// Tensors between guards, and their plan.
pub struct Tensors<T> {
    pub plan: BucketPlan<T>,
    each: Vec<Guarded<T>>,
}

impl Bench {
    pub fn new(backend: Backend) -> Self {
        Self::on(&backend.device(), 1)
    }

    /// The emulator is quickest with room for few threads.
    pub fn for_many_blocks(backend: Backend) -> Self {
        let Backend::Emulator(seed, schedule) = backend else { return Self::new(backend) };
        let emulator = Emulator::builder().seed(seed).schedule(schedule).resident_threads(256);
        Self::on(&emulator.build().devices()[0], 1)
    }

    fn on(device: &Device, seed: u64) -> Self {
        Self { queue: Queue::new(device).unwrap(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Untouched, and misaligned half of the time.
    pub fn blank<T: Pod>(&mut self, len: usize) -> Guarded<T> {
        let offset = if self.rng.bool() { self.rng.usize(1..8) } else { 0 };
        Guarded::at(&self.queue, len, offset)
    }

    /// Misaligned half of the time.
    pub fn holding<T: Pod>(&mut self, values: &[T]) -> Guarded<T> {
        let mut buffer = self.blank(values.len());
        buffer.write(values);
        buffer
    }

    /// `offset` elements past a multiple of 16 bytes.
    pub fn holding_at<T: Pod>(&self, values: &[T], offset: usize) -> Guarded<T> {
        let mut buffer = Guarded::at(&self.queue, values.len(), offset);
        buffer.write(values);
        buffer
    }

    pub fn values<T: Float>(&mut self, fill: Fill, len: usize) -> Vec<T> {
        let rng = &mut self.rng;
        let sign = |rng: &mut fastrand::Rng| u32::from(rng.bool()) << (8 * size_of::<T>() - 1);
        let tame = T::narrow(WILD).bits() - 1;
        let peak = [rng.u32(..300), tame, rng.u32(..tame), rng.u32(..tame)][rng.usize(..4)];
        let values = match fill {
            Fill::Normal | Fill::OneWild => normal(rng, len, 1.0),
            Fill::Awkward | Fill::Tame => awkward(rng, len),
            Fill::Peaked => (0..len).map(|_| within(rng, T::with_bits(peak))).collect(),
            Fill::Halves => (0..len).map(|_| T::narrow(rng.i32(-254..=254) as f32 / 2.0)).collect(),
            Fill::Close => {
                let spread = 1 << rng.u32(1..14);
                let value = |_| T::with_bits(peak.saturating_sub(rng.u32(..spread)) | sign(rng));
                (0..len).map(value).collect()
            }
            Fill::Equal => vec![T::with_bits(peak | sign(rng)); len],
            Fill::Zeros => (0..len).map(|_| T::with_bits(sign(rng))).collect(),
        };
        self.with_wild_values(fill, values)
    }

    fn with_wild_values<T: Float>(&mut self, fill: Fill, mut values: Vec<T>) -> Vec<T> {
        match fill {
            Fill::Tame => {
                let wild = values.iter_mut().filter(|value| is_wild(value.widen()));
                wild.for_each(|value| *value = T::narrow(1.0));
            }
            Fill::OneWild if !values.is_empty() => {
                let wild = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, WILD, -WILD];
                let at = self.rng.usize(..values.len());
                values[at] = T::narrow(wild[self.rng.usize(..wild.len())]);
            }
            _ => {}
        }
        values
    }

    /// Values for each tensor.
    pub fn values_for<T: Float>(&mut self, fill: Fill, layout: &Layout) -> Vec<Vec<T>> {
        layout.lens.iter().map(|&len| self.values(fill, len)).collect()
    }

    /// In any order, with or without gaps, and with about half of the offsets aligned.
    pub fn scattered(&mut self, lens: &[usize]) -> Layout {
        let mut order: Vec<_> = (0..lens.len()).collect();
        self.rng.shuffle(&mut order);
        let (mut offsets, mut end) = (vec![0; lens.len()], 0usize);
        for number in order {
            offsets[number] = match self.rng.u8(..4) {
                0 => end,
                1 => end + self.rng.usize(1..9),
                _ => end.next_multiple_of(8),
            };
            end = offsets[number] + lens[number];
        }
        Layout { lens: lens.to_vec(), offsets, bucket_len: end + self.rng.usize(..3) }
    }

    pub fn tensors<T: Float>(&mut self, layout: &Layout, values: &[Vec<T>]) -> Tensors<T> {
        let mut each: Vec<_> = values.iter().map(|values| self.holding(values)).collect();
        let views = each.iter_mut().map(Guarded::view_mut);
        let plan = BucketPlan::with_offsets(&self.queue, views, &layout.offsets, layout.bucket_len);
        Tensors { plan: plan.unwrap(), each }
    }

    /// Back to back.
    pub fn dense<T: Float>(&mut self, values: &[Vec<T>]) -> Tensors<T> {
        let mut each: Vec<_> = values.iter().map(|values| self.holding(values)).collect();
        let plan = BucketPlan::new(&self.queue, each.iter_mut().map(Guarded::view_mut));
        Tensors { plan: plan.unwrap(), each }
    }
}

impl Layout {
    /// A bucket that holds `tensors`, and `gap` everywhere else.
    pub fn bucket<T: Copy>(&self, tensors: &[Vec<T>], gap: T) -> Vec<T> {
        let mut bucket = vec![gap; self.bucket_len];
        for (tensor, &offset) in tensors.iter().zip(&self.offsets) {
            bucket[offset..offset + tensor.len()].copy_from_slice(tensor);
        }
        bucket
    }
}

impl<T: Pod> Tensors<T> {
    /// Waits, checks the guards, and gives the tensors one after the other.
    pub fn read(&self) -> Vec<T> {
        self.each.iter().flat_map(Guarded::read).collect()
    }

    pub fn write(&mut self, values: &[Vec<T>]) {
        self.each.iter_mut().zip(values).for_each(|(tensor, values)| tensor.write(values));
    }
}

/// An array of saved state, if the file has it.
pub fn saved_array(saved: &[u8], name: &str) -> Option<Vec<f32>> {
    let tensor = safetensors::SafeTensors::deserialize(saved).unwrap().tensor(name).ok()?;
    Some(tensor.data().chunks_exact(4).map(bytemuck::pod_read_unaligned).collect())
}

/// A property test in which each case has a new queue, and on the emulator a new schedule.
pub fn check<S: Strategy>(
    backend: Backend,
    cases: u32,
    strategy: S,
    test: impl Fn(&mut Bench, S::Value),
) {
    let gpu = backend.is_gpu().then(|| backend.device());
    property::check(cases, (property::schedules(1), strategy), |((seed, schedule), value)| {
        let device = gpu.clone().unwrap_or_else(|| backend.scheduled(seed, schedule).device());
        test(&mut Bench::on(&device, seed), value);
    });
}

/// Around nothing, a pack, a word of bits, and one or several tiles, or anything up to that.
pub fn lens() -> impl Strategy<Value = usize> {
    let around = (select(&[4, 32, 512, TILE, TILE, 2 * TILE, 5 * TILE][..]), 0..5usize);
    prop_oneof![
        1 => 0..3usize,
        5 => around.prop_map(|(middle, past)| middle + past - 2),
        1 => 0..100usize,
        2 => 0..4 * TILE,
    ]
}

/// The lengths of a few tensors, or of none.
pub fn lists() -> impl Strategy<Value = Vec<usize>> {
    proptest::collection::vec(prop_oneof![1 => Just(0), 6 => lens()], 0..5)
}

pub fn fills() -> impl Strategy<Value = Fill> {
    use Fill::{Awkward, Close, Equal, Halves, Normal, OneWild, Peaked, Tame, Zeros};
    select(&[Normal, Awkward, Tame, Peaked, Peaked, Halves, Close, Equal, Zeros, OneWild][..])
}

pub fn types() -> impl Strategy<Value = Type> {
    select(&Type::ALL[..])
}

/// Ordinary ones, and those that overflow, underflow, or spoil a product.
pub fn factors() -> impl Strategy<Value = f32> {
    let odd = select(&[1.0, 0.0, -0.0, 1e-8, 1e-40, 3e38, f32::INFINITY, f32::NAN][..]);
    prop_oneof![2 => -3.0f32..3.0, 1 => odd]
}
