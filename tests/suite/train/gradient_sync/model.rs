//! The settings of a synchronisation, and plain loops that say what it must give.

use std::ops::Range;

use rankfold::train::{Compression, Int8};
use rankfold::{Codec, Op, Wire, bf16, f16};
use rankfold_tests::data::Float;
use rankfold_tests::method::Method;
use rankfold_tests::reference::train::{
    OneBit, Selection, decode_int8, encode_int8, with_residual,
};
use rankfold_tests::reference::{all_reduce, convert, tiles};

/// A compression, and whether it has error feedback.
pub type Form = (Compression, bool);

pub const PLAIN: Form = (Compression::None, false);
pub const ONE_BIT: Form = (Compression::OneBit, true);
pub const TOP_K: Form = (Compression::TopK(0.1), true);

/// One form for each way in which a bucket is exchanged and a residual is kept.
pub const WAYS: [Form; 6] = [
    PLAIN,
    (Compression::Narrow(Wire::F16), true),
    (Compression::Tiles(Codec::Q4), true),
    (Compression::Int8, true),
    ONE_BIT,
    TOP_K,
];

/// Every form that is allowed.
pub fn forms() -> Vec<Form> {
    let mut forms = vec![PLAIN, (Compression::Tiles(Codec::Raw), false), ONE_BIT, TOP_K];
    let narrow = [Wire::F16, Wire::Bf16].map(Compression::Narrow);
    for lossy in [&narrow[..], &tiles::LOSSY.map(Compression::Tiles), &[Compression::Int8]].concat()
    {
        forms.extend([(lossy, false), (lossy, true)]);
    }
    forms
}

/// What all ranks agree on.
#[derive(Clone, Debug)]
pub struct Case {
    pub form: Form,
    pub lens: Vec<usize>,
    /// In elements, so that the buckets are the same for every type.
    pub bucket_len: usize,
}

impl Case {
    /// Two small buckets: the tensors 1 to 3, and then tensor 0.
    pub fn small(form: Form) -> Self {
        Self { form, lens: vec![70, 33, 0, 5], bucket_len: 64 }
    }

    pub fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Where these tensors lie when all are back to back.
    pub fn place(&self, tensors: Range<usize>) -> Range<usize> {
        self.lens[..tensors.start].iter().sum()..self.lens[..tensors.end].iter().sum()
    }

    /// From the last tensor on, a bucket takes all that fit, and one with elements at least.
    pub fn buckets(&self) -> Vec<Range<usize>> {
        let (mut buckets, mut end) = (Vec::new(), self.lens.len());
        while end > 0 {
            let fits = |&start: &usize| {
                let lens = &self.lens[start..end];
                lens.iter().sum::<usize>() <= self.bucket_len
                    || lens.iter().filter(|&&len| len > 0).count() == 1
            };
            let start = (0..end).find(fits).unwrap();
            buckets.push(start..end);
            end = start;
        }
        buckets
    }
}

/// All ranks of a synchronisation. Each rank's tensors lie back to back.
pub struct Model {
    pub case: Case,
    /// For each rank. They stay zero without error feedback.
    pub residuals: Vec<Vec<f32>>,
}

impl Model {
    pub fn new(case: &Case, world: usize) -> Self {
        Self { case: case.clone(), residuals: vec![vec![0.0; case.len()]; world] }
    }

    /// The average that every rank gets.
    pub fn step<T: Float>(&mut self, gradients: &[Vec<T>]) -> Vec<T> {
        let mut buckets = Vec::new();
        for tensors in self.case.buckets() {
            let place = self.case.place(tensors.clone());
            let inputs: Vec<_> = gradients.iter().map(|all| all[place.clone()].to_vec()).collect();
            buckets.insert(0, self.average(tensors, &inputs));
        }
        let average: Vec<T> = buckets.concat();
        if average.iter().any(|value| !value.widen().is_finite()) {
            self.residuals.iter_mut().for_each(|residual| residual.fill(0.0));
        }
        average
    }

    fn average<T: Float>(&mut self, tensors: Range<usize>, inputs: &[Vec<T>]) -> Vec<T> {
        let ((compression, has_feedback), average) = (self.case.form, Method::from(Op::Average));
        let reduction = match compression {
            Compression::None => Some(average),
            Compression::Narrow(wire) => Some(Method { wire: Some(wire), ..average }),
            Compression::Tiles(codec) => Some(Method { codec: Some(codec), ..average }),
            _ => None,
        };
        if let (Some(method), false) = (reduction, has_feedback) {
            return all_reduce(method, inputs);
        }
        let (place, lens) = (self.case.place(tensors.clone()), &self.case.lens[tensors]);
        let mut sent = Vec::new();
        for (input, residual) in inputs.iter().zip(&mut self.residuals) {
            let residual = &mut residual[place.clone()];
            let values = with_residual(&convert(input), has_feedback.then_some(&*residual));
            let decoded = round_trip(compression, &values, lens);
            for i in (0..values.len()).filter(|_| has_feedback) {
                residual[i] = values[i] - decoded[i];
            }
            sent.push(if reduction.is_some() { values } else { decoded });
        }
        convert(&all_reduce(reduction.unwrap_or(average), &sent))
    }
}

/// What is left of one rank's bucket, whose tensors have these lengths.
fn round_trip(compression: Compression, values: &[f32], lens: &[usize]) -> Vec<f32> {
    let len = values.len();
    let by_tensor = |round_trip: fn(&[f32]) -> Vec<f32>| {
        let mut rest = values;
        lens.iter().flat_map(|&len| round_trip(rest.split_off(..len).unwrap())).collect()
    };
    match compression {
        Compression::Narrow(Wire::F16) => convert(&convert::<_, f16>(values)),
        Compression::Narrow(Wire::Bf16) => convert(&convert::<_, bf16>(values)),
        Compression::Tiles(codec) => tiles::decode(codec, &tiles::encode(codec, values), len),
        Compression::Int8 => by_tensor(|tensor| {
            let (codes, peak) = encode_int8(Int8::Symmetric, tensor);
            decode_int8(Int8::Symmetric, &codes, &peak)
        }),
        // The order of a sum in `f64` shows in a mean's last bit about once in 2^25 times.
        Compression::OneBit => {
            by_tensor(|tensor| OneBit::encode(tensor, None).decode(tensor.len()))
        }
        Compression::TopK(share) => {
            Selection::of(values, 0.0, (share * len as f64).ceil() as usize).expand(len)
        }
        _ => panic!("{compression} has no reference"),
    }
}
