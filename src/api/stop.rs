//! Stopping endpoints.

use super::client::Client;
use super::site::Place;
use crate::config::Config;
use crate::control::Stopped;
use crate::error::Result;
use crate::scheduler::Target;
use crate::types::status::Event;

impl Client {
    /// Ends an endpoint, and confirms that its jobs are gone. It needs no supervisor, and no readable state.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its jobs cannot be confirmed gone.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.stop_each(&[name])
            .await?
            .into_iter()
            .try_for_each(|stopped| stopped.outcome)
    }

    /// Ends these endpoints together. One that has ended already is left out of the result.
    ///
    /// # Errors
    ///
    /// If one of them does not exist. Then none is stopped.
    pub async fn stop_each(&self, names: &[&str]) -> Result<Vec<Stopped>> {
        self.machines.stop_each(names).await
    }

    /// Ends every endpoint that this machine knows of.
    pub async fn stop_all(&self) -> Vec<Stopped> {
        self.machines.stop_all().await
    }

    /// Ends the endpoints on one target, or the one with this name, and also their jobs that this machine has no record
    /// of.
    ///
    /// # Errors
    ///
    /// If the place is wrong.
    pub async fn stop_on(&self, place: &Place, name: Option<&str>) -> Result<Vec<Stopped>> {
        let pool = self
            .locate(&self.config_for_stopping(place)?, place)?
            .for_reaching();
        Ok(self.machines.stop_on(&pool, name).await)
    }

    /// A target that is written out needs no configuration.
    fn config_for_stopping(&self, place: &Place) -> Result<Config> {
        let on = place.flags.checked()?.target()?;
        let is_written_out = on.is_some_and(|on| {
            on.parse::<Target>()
                .is_ok_and(|target| target.to_string() == on)
        });
        match Config::load(self.home()) {
            Err(error) if is_written_out => {
                self.emit(Event::Warning(format!("{error:#}")));
                Ok(Config::default())
            }
            config => config,
        }
    }
}
