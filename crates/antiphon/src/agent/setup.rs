//! Fits the agent to its model: which tools, how much output, which settings.

use std::sync::Arc;

use antiphon_agent::{Agent, Client, Tool};
use antiphon_client::Request;
use antiphon_client::protocol::{Thinking, ToolChoice};

use super::tools::{self, Bench};
use super::{Config, Folder, prompt};
use crate::profile::Profile;

/// A window up to this size is small, and is taken to come with a small model.
const SMALL_WINDOW: u64 = 16_384;
/// The warning then comes with the first repeat.
const WEAK_REPEATS: u32 = 3;

/// What every conversation of this process is made from.
pub struct Setup {
    pub profile: Profile,
    pub folder: Arc<Folder>,
    client: Client,
    config: Config,
    system: String,
    tools: Vec<Tool>,
}

impl Setup {
    /// Asks the server about its model, and starts the MCP servers.
    pub async fn prepare(client: Client, config: Config, folder: Arc<Folder>) -> anyhow::Result<Self> {
        let mut profile = Profile::learn(&client, config.model.as_deref()).await?;
        profile.window = config.context.map_or(profile.window, u64::from);
        let system = prompt::system(&folder, profile.window, profile.window <= SMALL_WINDOW)?;
        let mut setup = Self { profile, folder, client, config, system, tools: Vec::new() };

        let Profile { window, takes_images, .. } = setup.profile;
        let bench = Bench::new(Arc::clone(&setup.folder), window, takes_images, setup.is_weak())?;
        setup.tools = bench.tools().into_iter().filter(|tool| setup.uses(tool.name())).collect();
        let servers = setup.config.mcp.iter().filter(|(name, _)| setup.config.picks(name) != Some(false));
        for server in futures_util::future::try_join_all(servers.map(|(name, it)| it.start(name))).await? {
            setup.tools.extend(server.images(takes_images).tools());
        }
        Ok(setup)
    }

    pub fn agent(&self) -> Agent {
        let helper = self.worker(|tool| tool.name() != "todo");
        let task = self.uses("task").then(|| Tool::subagent("task", prompt::TASK, helper));
        self.worker(|_| true).tools(task)
    }

    pub fn is_small(&self) -> bool {
        self.profile.window <= SMALL_WINDOW
    }

    /// Claude is no weaker for being given a small window.
    fn is_weak(&self) -> bool {
        self.is_small() && self.client.model(&self.profile.id).facts().is_none()
    }

    fn uses(&self, tool: &str) -> bool {
        self.config.picks(tool).unwrap_or(!self.is_small() || tools::FEW.contains(&tool))
    }

    fn worker(&self, wanted: impl Fn(&Tool) -> bool) -> Agent {
        let mut agent = Agent::new(self.client.model(&self.profile.id))
            .context_window(self.profile.window)
            .system(&self.system)
            .tools(self.tools.iter().filter(|tool| wanted(tool)).cloned())
            .with(|request| self.tune(request, self.tools.iter().any(&wanted)));
        if self.is_weak() {
            agent = agent.max_repeats(WEAK_REPEATS);
        }
        if let Some(turns) = self.config.max_turns {
            agent = agent.max_turns(turns.get());
        }
        if let Some(dollars) = self.config.max_cost {
            agent = agent.max_cost(dollars);
        }
        agent
    }

    fn tune(&self, request: &mut Request, agent_has_tools: bool) {
        if let Some(effort) = self.config.effort.as_deref() {
            request.output_config.get_or_insert_default().effort = Some(effort.into());
        }
        if !self.is_small() {
            request.thinking = self.profile.thinks.then(Thinking::adaptive);
        } else if self.is_weak() {
            // A small model's less likely tokens are mostly mistakes, and so is a second call made
            // before it has seen the result of the first.
            request.temperature = Some(0.0);
            request.max_tokens = Some(self.profile.window.div_ceil(4));
            let mut one_call = ToolChoice::auto();
            if let ToolChoice::Auto { disable_parallel_tool_use, .. } = &mut one_call {
                *disable_parallel_tool_use = Some(true);
            }
            request.tool_choice = agent_has_tools.then_some(one_call);
        }
    }
}
