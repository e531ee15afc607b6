// SPDX-License-Identifier: GPL-2.0

//! The RDMA driver for Microsoft Azure Network Adapters.
//!
//! Each module imports only from those below it:
//!
//! - [`verbs`] implements the provider traits, and dispatches each verb.
//! - [`kverbs`] serves kernel consumers: their CQs and QPs, and the data path.
//! - [`rnic`] has the firmware objects of the RoCE engine. [`eth`] has those of raw Ethernet.
//! - [`common`] has what both devices use.
//!
//! `docs/architecture.md` shows the locks, and who owns what.

#![forbid(unsafe_code)]

mod common;
mod eth;
mod kverbs;
mod rnic;
mod verbs;

pub use common::mr::rights;

use gdma::ModuleState;
use kernel::{
    auxiliary, device::Core, driver, prelude::*, time::Delta, InPlaceModule, ModuleMetadata,
};
use kverbs::sleep::AfterSleep;
use rdma::sleep::SleepNotifier;
use verbs::probe::{self, Parameters, Role};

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
        kernel_rc: u8 {
            default: 1,
            description: "Offer RC QPs and fast registration to kernel consumers (default 1)",
        },
    },
}

#[pin_data]
struct Module {
    #[pin]
    _driver: driver::Registration<auxiliary::Adapter<Driver>>,
    _state: ModuleState,
    #[pin]
    _after_sleep: SleepNotifier<AfterSleep>,
}

impl InPlaceModule for Module {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _state: ModuleState::new()?,
            _after_sleep <- SleepNotifier::new(AfterSleep),
            _driver <- driver::Registration::new(Self::NAME, module),
        })
    }
}

compat::auxiliary_device_table!(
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
    type Data<'bound> = ();

    const ID_TABLE: auxiliary::IdTable<Role> = &DEVICES;

    fn probe<'bound>(
        device: &'bound auxiliary::Device<Core<'_>>,
        role: &'bound Role,
    ) -> impl PinInit<(), Error> + 'bound {
        let seconds: u32 = compat::parameter(module_parameters::removal_timeout.value());
        let kernel_rc: u8 = compat::parameter(module_parameters::kernel_rc.value());
        let parameters = Parameters {
            removal_timeout: Delta::from_secs(seconds.into()),
            kernel_rc: kernel_rc != 0,
        };
        probe::probe(device, *role, parameters)
    }
}
