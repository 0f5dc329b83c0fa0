//! This machine's network interfaces.

use std::net::IpAddr;

use sysinfo::Networks;

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
}

impl Interface {
    /// The one that is `named`, or else the one that has `address`.
    pub fn find(named: Option<&str>, address: IpAddr) -> Result<Self> {
        let all = with_ipv4();
        let is_meant = |interface: &&Self| match named {
            Some(name) => interface.name == name,
            None => interface.address == address,
        };
        if let Some(found) = all.iter().find(is_meant) {
            return Ok(found.clone());
        }
        let wanted = match named {
            Some(name) => format!("{name} with an IPv4 address"),
            None => format!("with the address {address}"),
        };
        let names: Vec<_> = all.into_iter().map(|interface| interface.name).collect();
        let problem = format!("{} has no interface {wanted}", super::hostname());
        Err(Error::new(problem).with_hint(format!(
            "set `interface` in the profile to one of {}",
            names.join(", ")
        )))
    }
}

fn with_ipv4() -> Vec<Interface> {
    let mut all = Vec::new();
    for (name, data) in &Networks::new_with_refreshed_list() {
        let addresses = data.ip_networks().iter().map(|network| network.addr);
        all.extend(addresses.filter(IpAddr::is_ipv4).map(|address| Interface {
            name: name.clone(),
            address,
        }));
    }
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}
