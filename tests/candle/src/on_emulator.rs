//! Collectives on candle's CPU tensors, which are copied to the emulator and back.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, WithDType};
use rankfold::{Buffer, Communicator, CommunicatorBuilder, Id, Number, Op, Queue};

pub struct Comm(Communicator);

pub fn device(_rank: usize) -> Result<Device> {
    Ok(Device::Cpu)
}

impl Comm {
    pub fn join(
        settings: &CommunicatorBuilder,
        _: &Device,
        rank: usize,
        world: usize,
        id: Id,
    ) -> Result<Self> {
        Ok(Self(settings.join(&Queue::new(&rankfold::Device::emulator())?, rank, world, &id)?))
    }

    pub fn split(&mut self, colour: u32) -> Result<Self> {
        self.0.split(Some(colour), 0)?.map(Self).context("it has a colour")
    }

    pub fn sum<T: WithDType + Number>(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let mut values = self.upload::<T>(tensor)?;
        self.0.all_reduce_in_place(&mut values, Op::Sum)?;
        download(&values, tensor.dims())
    }

    pub fn all_gather(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let part = self.upload::<f32>(tensor)?;
        let mut all = self.0.queue().zeros(part.len() * self.0.world_size())?;
        self.0.all_gather(&part, &mut all)?;
        download(&all, &[all.len()])
    }

    /// The emulator runs only while the host waits.
    pub fn send<T: WithDType + Number>(&mut self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.0.send(&self.upload::<T>(tensor)?, peer)?;
        Ok(self.0.queue().synchronize()?)
    }

    pub fn recv<T: WithDType + Number>(&mut self, shape: &[usize], peer: usize) -> Result<Tensor> {
        let mut values = self.0.queue().zeros::<T>(shape.iter().product())?;
        self.0.recv(&mut values, peer)?;
        download(&values, shape)
    }

    fn upload<T: WithDType + Number>(&self, tensor: &Tensor) -> Result<Buffer<T>> {
        Ok(self.0.queue().upload(&tensor.flatten_all()?.to_vec1()?)?)
    }
}

fn download<T: WithDType + Number>(values: &Buffer<T>, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(values.to_vec()?, shape, &Device::Cpu)?)
}
