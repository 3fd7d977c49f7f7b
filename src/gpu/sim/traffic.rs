//! Flows that share links with max-min fairness.

use std::collections::BTreeSet;

use smallvec::SmallVec;

/// Rates that differ by less than this fraction are equal.
const ROUNDING: f64 = 1e-9;

/// Links, each with the seconds of it that one unit of work takes up. Between two GPUs there are four.
pub type Costs = SmallVec<(usize, f64), 4>;

/// The links that a flow takes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    pub costs: Costs,
    /// The flow's rate when it is alone.
    pub top_rate: f64,
    /// While this link carries anything, only this share of the top rate is left.
    pub opposed: Option<(usize, f64)>,
}

impl Route {
    fn links(&self) -> impl Iterator<Item = usize> {
        self.costs.iter().chain(&self.opposed).map(|entry| entry.0)
    }

    fn opposed_rate(&self) -> f64 {
        self.top_rate * self.opposed.map_or(1.0, |(_, share)| share)
    }
}

/// A GPU and one of its streams.
pub type Owner = (usize, usize);

#[derive(Default)]
struct Flow {
    owner: Owner,
    route: Route,
    /// The work that was left at the moment `since`.
    work: f64,
    since: f64,
    rate: f64,
    finish: f64,
    visited: bool,
}

impl Flow {
    /// Whether `route` would give it the same rate: it differs at most in limits that are not met.
    fn keeps_rate_on(&self, route: &Route) -> bool {
        let limit = self.route.opposed_rate().min(route.opposed_rate());
        let same_links = self.route.costs == route.costs && self.route.links().eq(route.links());
        self.route == *route || (same_links && self.rate < limit * (1.0 - ROUNDING))
    }
}

#[derive(Clone, Default)]
struct Link {
    /// The flows that use the link, or are opposed by it.
    flows: Vec<usize>,
    users: usize,
    spare: f64,
    demand: f64,
    visited: bool,
}

#[derive(Default)]
pub struct Traffic {
    flows: Vec<Flow>,
    /// The active flows by their finish. Times are never negative, so their bits sort.
    active: BTreeSet<(u64, usize)>,
    vacant: Vec<usize>,
    links: Vec<Link>,
    /// Links whose flows have changed since the rates were set.
    changed: Vec<usize>,
    /// A flow that has just finished. If its stream goes on at the same rate, no other changes.
    spent: Option<usize>,
}

impl Traffic {
    pub fn start(&mut self, owner: Owner, route: Route, work: f64, now: f64) {
        let flows = &self.flows;
        let goes_on =
            |id: &mut usize| flows[*id].owner == owner && flows[*id].keeps_rate_on(&route);
        if let Some(id) = self.spent.take_if(goes_on) {
            let flow = &mut self.flows[id];
            (flow.route, flow.work, flow.since) = (route, work, now);
            return self.set_rate(id, self.flows[id].rate, now);
        }
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.flows.push(Flow::default());
            self.flows.len() - 1
        });
        for link in route.links() {
            if link >= self.links.len() {
                self.links.resize(link + 1, Link::default());
            }
            self.links[link].flows.push(id);
            self.changed.push(link);
        }
        for &(link, _) in &route.costs {
            self.links[link].users += 1;
        }
        let top_rate = route.top_rate;
        self.flows[id] = Flow {
            owner,
            route,
            work,
            since: now,
            // It differs from every time, so that `set_rate` makes the flow active.
            finish: f64::NAN,
            ..Flow::default()
        };
        self.set_rate(id, top_rate, now);
    }

    fn set_rate(&mut self, id: usize, rate: f64, now: f64) {
        let flow = &mut self.flows[id];
        flow.work = (flow.work - flow.rate * (now - flow.since)).max(0.0);
        (flow.since, flow.rate) = (now, rate);
        let before = std::mem::replace(&mut flow.finish, now + flow.work / rate);
        if before != flow.finish {
            self.active.remove(&(before.to_bits(), id));
            self.active.insert((flow.finish.to_bits(), id));
        }
    }

    /// The time and number of the flow that finishes next.
    pub fn next_finish(&mut self, now: f64) -> Option<(f64, usize)> {
        if let Some(id) = self.spent.take() {
            self.remove(id);
        }
        if !self.changed.is_empty() {
            self.share_out(now);
        }
        let &(finish, id) = self.active.first()?;
        Some((f64::from_bits(finish), id))
    }

    /// Ends the flow that [`Self::next_finish`] has named.
    pub fn finish(&mut self, id: usize) -> Owner {
        self.spent = Some(id);
        self.flows[id].owner
    }

    pub fn cancel(&mut self, gpu: usize) {
        for (_, id) in self.active.clone() {
            if self.flows[id].owner.0 == gpu {
                self.spent.take_if(|spent| *spent == id);
                self.remove(id);
            }
        }
    }

    fn remove(&mut self, id: usize) {
        let route = std::mem::take(&mut self.flows[id].route);
        for link in route.links() {
            self.links[link].flows.retain(|&flow| flow != id);
            self.changed.push(link);
        }
        for (link, _) in route.costs {
            self.links[link].users -= 1;
        }
        self.active.remove(&(self.flows[id].finish.to_bits(), id));
        self.vacant.push(id);
    }

    /// The flows and links that the changes can reach. The others keep their rates.
    fn affected(&mut self) -> (SmallVec<usize, 8>, SmallVec<usize, 16>) {
        let (mut flows, mut links) = (SmallVec::new(), SmallVec::new());
        while let Some(link) = self.changed.pop() {
            if std::mem::replace(&mut self.links[link].visited, true) {
                continue;
            }
            links.push(link);
            for &id in &self.links[link].flows {
                if !std::mem::replace(&mut self.flows[id].visited, true) {
                    flows.push(id);
                    self.changed.extend(self.flows[id].route.links());
                }
            }
        }
        flows.iter().for_each(|&id| self.flows[id].visited = false);
        links.iter().for_each(|&id| self.links[id].visited = false);
        (flows, links)
    }

    /// Raises all rates together, and fixes each where it meets its top or a full link.
    fn share_out(&mut self, now: f64) {
        let (mut rising, links) = self.affected();
        links.iter().for_each(|&id| self.links[id].spare = 1.0);
        while !rising.is_empty() {
            links.iter().for_each(|&id| self.links[id].demand = 0.0);
            for &id in &rising {
                for &(link, cost) in &self.flows[id].route.costs {
                    self.links[link].demand += cost;
                }
            }
            let limits: SmallVec<_, 8> = rising.drain(..).map(|id| (id, self.limit(id))).collect();
            let level = (limits.iter()).fold(f64::INFINITY, |level, limit| level.min(limit.1));
            for (id, limit) in limits {
                if limit > level * (1.0 + ROUNDING) {
                    rising.push(id);
                    continue;
                }
                self.set_rate(id, level, now);
                for &(link, cost) in &self.flows[id].route.costs {
                    self.links[link].spare -= level * cost;
                }
            }
        }
    }

    fn limit(&self, id: usize) -> f64 {
        let route = &self.flows[id].route;
        let mut limit = match route.opposed {
            Some((link, _)) if self.links[link].users > 0 => route.opposed_rate(),
            _ => route.top_rate,
        };
        for &(link, _) in &route.costs {
            let link = &self.links[link];
            limit = limit.min(link.spare.max(f64::EPSILON) / link.demand);
        }
        limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_flow_cannot_use_goes_to_the_others() {
        let mut traffic = Traffic::default();
        for (gpu, top_rate, work) in [(0, 2.0, 2.0), (1, 10.0, 9.0), (2, 10.0, 19.0)] {
            let route = Route {
                costs: [(0, 0.1)].into(),
                top_rate,
                opposed: None,
            };
            traffic.start((gpu, 0), route, work, 0.0);
        }
        // Rates of 2, 4 and 4 for a second, then 5 and 5 for a second, then 10.
        let mut now = 0.0;
        for gpu in 0..3 {
            let (time, id) = traffic.next_finish(now).unwrap();
            now = time;
            assert_eq!(traffic.finish(id), (gpu, 0));
            assert!((now - (gpu + 1) as f64).abs() < 1e-9, "{now}");
        }
        assert_eq!(traffic.next_finish(now), None);
    }

    #[test]
    fn a_stream_that_goes_on_meets_its_new_limit() {
        let route = |top_rate| Route {
            costs: [(0, 0.1)].into(),
            top_rate,
            opposed: None,
        };
        let (mut traffic, mut now) = (Traffic::default(), 0.0);
        traffic.start((1, 0), route(10.0), 1e6, now);
        for (top_rate, rate) in [(9.0, 5.0), (8.0, 5.0), (2.0, 2.0), (3.0, 3.0), (9.0, 5.0)] {
            traffic.start((0, 0), route(top_rate), rate, now);
            let (time, id) = traffic.next_finish(now).unwrap();
            assert!((time - now - 1.0).abs() < 1e-9, "{top_rate}");
            traffic.finish(id);
            now = time;
        }
    }
}
