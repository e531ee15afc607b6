// SPDX-License-Identifier: GPL-2.0

//! The two verbs devices of a PCI function.

use crate::{adapter::Adapter, ah, context, cq, mr, pd, qp, wq};
use gdma::{cq_table::CqTable, Gdma};
use kernel::{
    auxiliary,
    device::Bound,
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use mana_hw::{
    abi,
    command::{
        adapter::{QueryCapabilities, QueryResources},
        Recipient,
    },
    fast_mr,
    limits::{Feature, Limits},
};
use rdma::device::{Attributes, Config, DriverId, Provider, Registration};

const MICROSOFT: u32 = 0x1414;

/// An acknowledgement takes at most 4 us times two to this power.
const ACK_DELAY: u8 = 16;

/// Which of mana.ko's auxiliary devices this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// `mana_N`: RoCE.
    Rdma,
    /// `manae_N`: raw Ethernet queues for programs.
    Ethernet,
}

/// One verbs device.
pub(crate) struct Mana {
    // The adapter's event queues go before the table that their events are looked up in.
    adapter: Option<Adapter>,
    pub(crate) cq_table: Arc<CqTable>,
    /// The throttle events of all its EQs.
    pub(crate) throttles: Arc<Atomic<u64>>,
    pub(crate) limits: Limits,
    pub(crate) ports: u32,
    pub(crate) gdma: Arc<Gdma>,
}

impl Mana {
    pub(crate) fn register<'bound>(
        module: &'static ThisModule,
        device: &'bound auxiliary::Device<Bound>,
        role: Role,
    ) -> Result<Registration<'bound, Self>> {
        let gdma = Gdma::new(device)?;
        gdma.learn_echo(Recipient::Function);
        let limits = match role {
            Role::Rdma => {
                gdma.learn_echo(Recipient::Rdma);
                Limits::rdma(&gdma.call(&QueryCapabilities {})?, gdma.has_large_pages())
            }
            Role::Ethernet => Limits::ethernet(&gdma.call(&QueryResources {})?),
        };
        let is_rdma = role == Role::Rdma;
        let ports = if is_rdma && !limits.has(Feature::MultiplePorts) {
            1
        } else {
            gdma.ports()
        };
        let guid = gdma.netdev(1).ok_or(ENODEV)?.guid();
        let config = Config {
            name: if is_rdma { c"mana" } else { c"manae" },
            // One GUID must not name two devices.
            guid: if is_rdma { guid } else { [0; 8] },
            ports,
            vectors: gdma.vectors(),
            device_memory: is_rdma,
        };
        if is_rdma {
            // mana-rdma-selftest reads this line.
            dev_info!(device, "firmware features {:#x}\n", limits.features());
        }
        if is_rdma && !limits.has_kernel_rc() {
            dev_info!(
                device,
                "no kernel RC QPs or fast registration: the firmware lacks extended WQEs or power-of-two send queues\n"
            );
        }
        if let Some((name, value, least)) = limits.gsi_shortfall().filter(|_| is_rdma) {
            dev_warn!(
                device,
                "no rdma_cm: the firmware's {} is {}, and the GSI QP needs {}\n",
                name,
                value,
                least
            );
        }

        let throttles = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        let cq_table = CqTable::new(&gdma)?;
        let mana = Self {
            adapter: is_rdma
                .then(|| Adapter::new(&gdma, &limits, ports, &cq_table, &throttles))
                .transpose()?,
            cq_table,
            throttles,
            limits,
            ports,
            gdma,
        };
        Registration::new(module, device.parent(), config, mana)
    }

    /// The RDMA engine, which the Ethernet device does not have.
    pub(crate) fn adapter(&self) -> Result<&Adapter> {
        self.adapter.as_ref().ok_or(EOPNOTSUPP)
    }

    pub(crate) fn role(&self) -> Role {
        match self.adapter {
            Some(_) => Role::Rdma,
            None => Role::Ethernet,
        }
    }
}

impl Provider for Mana {
    const DRIVER_ID: DriverId = DriverId::Mana;
    const ABI_VERSION: u32 = abi::VERSION;

    type Context = context::Context;
    type Pd = pd::Pd;
    type Mr = mr::Mr;
    type Mw = mr::Mw;
    type Dm = mr::Dm;
    type Cq = cq::Cq;
    type Qp = qp::Qp;
    type Wq = wq::Wq;
    type Ah = ah::Ah;

    fn attributes(&self) -> Attributes {
        let limits = &self.limits;
        Attributes {
            vendor_id: MICROSOFT,
            vendor_part_id: self.gdma.device_type().into(),
            max_mr_size: u64::MAX,
            page_size_cap: limits.page_size_cap,
            max_qp: limits.max_qp,
            max_qp_wr: limits.max_qp_wr,
            max_send_sge: limits.max_send_sge,
            max_recv_sge: limits.max_recv_sge,
            // The buffers of a READ go on a receive queue.
            max_sge_rd: limits.max_recv_sge.min(limits.max_send_sge),
            max_cq: limits.max_cq,
            max_cqe: limits.max_cqe,
            max_mr: limits.max_mr,
            max_mw: limits.max_mw,
            max_pd: limits.max_pd,
            max_ah: i32::MAX as u32,
            max_qp_rd_atom: limits.max_qp_rd_atom,
            max_qp_init_rd_atom: limits.max_qp_init_rd_atom,
            max_fast_reg_page_list_len: u32::from(limits.has_kernel_rc()) * fast_mr::MAX_PAGES,
            local_ca_ack_delay: ACK_DELAY,
            rnr_nak: true,
            raw_ip_checksum: self.role() == Role::Ethernet,
        }
    }
}
