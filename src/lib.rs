// SPDX-License-Identifier: GPL-2.0

//! The RDMA driver for Microsoft Azure Network Adapters.
//!
//! `docs/architecture.md` shows the layers, the locks and who owns what.

#![forbid(unsafe_code)]

mod adapter;
mod ah;
mod context;
mod counters;
mod cq;
mod device;
mod mr;
mod pd;
mod port;
mod qp;
mod wq;

pub use mr::rights;

use device::{Mana, Role};
use gdma::ModuleState;
use kernel::{
    auxiliary, device::Core, driver, prelude::*, time::Delta, InPlaceModule, ModuleMetadata,
};
use rdma::device::Registration;

module! {
    type: Module,
    name: "mana_rdma",
    description: "RDMA driver for Microsoft Azure Network Adapters",
    license: "GPL v2",
    imports_ns: ["NET_MANA"],
    params: {
        removal_timeout: u32 {
            default: 90,
            description: "Seconds that removing a device waits for kernel consumers (default 90)",
        },
    },
}

#[pin_data]
struct Module {
    #[pin]
    _driver: driver::Registration<auxiliary::Adapter<Driver>>,
    _state: ModuleState,
}

impl InPlaceModule for Module {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _state: ModuleState::new()?,
            _driver <- driver::Registration::new(Self::NAME, module),
        })
    }
}

kernel::auxiliary_device_table!(
    DEVICES,
    Role,
    [
        (auxiliary::DeviceId::new(c"mana", c"rdma"), Role::Rdma),
        (auxiliary::DeviceId::new(c"mana", c"eth"), Role::Ethernet),
    ]
);

struct Driver;

impl auxiliary::Driver for Driver {
    type IdInfo = Role;
    type Data<'bound> = Registration<'bound, Mana>;

    const ID_TABLE: auxiliary::IdTable<Role> = &DEVICES;

    fn probe<'bound>(
        device: &'bound auxiliary::Device<Core<'_>>,
        role: &'bound Role,
    ) -> impl PinInit<Self::Data<'bound>, Error> + 'bound {
        Mana::register(kernel::module::this_module::<Module>(), device, *role)
    }

    fn unbind<'bound>(device: &'bound auxiliary::Device<Core<'_>>, this: Pin<&Self::Data<'bound>>) {
        let seconds = module_parameters::removal_timeout.value();
        let Ok(adapter) = this.adapter() else { return };
        if !adapter
            .kernel_qps
            .stop_all(Delta::from_secs(seconds.into()))
        {
            dev_warn!(
                device,
                "the NVMe host has not let go within removal_timeout ({} s), and will delete its controllers\n",
                seconds
            );
        }
    }
}
