//! The manual. Begin with [`getting_started`].

#[doc = idem_macros::guide!("getting-started")]
pub mod getting_started {}

#[doc = idem_macros::guide!("options")]
pub mod options {}

#[doc = idem_macros::guide!("responses")]
pub mod responses {}

#[doc = idem_macros::guide!("stores")]
pub mod stores {}

#[doc = idem_macros::guide!("faults")]
pub mod faults {}

#[doc = idem_macros::guide!("transactions")]
pub mod transactions {}

#[doc = idem_macros::guide!("functions")]
pub mod functions {}

#[doc = idem_macros::guide!("guards")]
pub mod guards {}

#[doc = idem_macros::guide!("routers")]
pub mod routers {}

#[doc = idem_macros::guide!("operations")]
pub mod operations {}

#[doc = idem_macros::guide!("data")]
pub mod data {}

#[doc = idem_macros::guide!("extending")]
pub mod extending {}

#[doc = idem_macros::guide!("glossary")]
pub mod glossary {}

#[doc = idem_macros::guide!("speed")]
pub mod speed {}

#[doc = idem_macros::guide!("architecture")]
pub mod architecture {}

#[doc = idem_macros::guide!("format")]
pub mod format {}
