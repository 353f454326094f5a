# Reach a station in a circular orbit, and match its speed. Train on it with: steadyrl train spacecraft.yaml
# steadyrl.tasks:Spacecraft is the same task in Python.

using LinearAlgebra: norm

# The station's orbit has radius 1 and takes 2π, so the planet's gravitational parameter is 1.
const PLANET_RADIUS = 0.94
const ARRIVAL_GAP = 0.005
const MAX_BURN = 0.035
const COAST_TIME, COAST_RANGE = 0.15, 0.05
const SCALE = 0.05  # of the distances and speeds that are observed

mutable struct Spacecraft
    burns::Int
    start::Union{Nothing,Vector{Float64}}
    state::Vector{Float64}  # position and velocity in the station's turning frame: up, along its track, and across
    burnt::Int
end

make(; burns=8, start=nothing) = Spacecraft(burns, start, zeros(6), 0)

observation_space(craft) = Box(-1, 1, 12; type=Float32)

"A burn on three axes, a throttle, and the length of the coast that follows."
action_space(craft) = Box(-1, 1, 5; type=Float32)

function reset!(craft)
    direction = randn(3)
    drawn = [direction / norm(direction) * (0.03 + 0.02rand()); 0.02rand(3) .- 0.01]
    craft.state, craft.burnt = something(craft.start, drawn), 0
    observe(craft)
end

function step!(craft, action)
    burn = MAX_BURN * (0.75 + action[4] / 4) * action[1:3]
    before = gap(craft.state)
    craft.state = coast(craft.state + [zeros(3); burn], COAST_TIME + COAST_RANGE * action[5])
    craft.burnt += 1

    after = gap(craft.state)
    arrival, impact = after < ARRIVAL_GAP, altitude(craft.state) <= 0
    reward = clamp(3log((before + 1e-9) / (after + 1e-9)) - 5norm(burn), -3, 5) + 10arrival - 2impact
    terminated = arrival || impact || craft.burnt >= craft.burns
    observe(craft), reward, terminated, false, (; arrival, impact, gap=after)
end

function observe(craft)
    size = gap(craft.state)
    lengths = tanh.([craft.state; size; altitude(craft.state)] / SCALE)
    [lengths; craft.state[1:3] / (size + 1e-9); 1 - 2craft.burnt / craft.burns]
end

"How far the craft is from resting at the station. A speed counts as the way that it covers in one coast."
gap(state) = hypot(norm(state[1:3]), COAST_TIME * norm(state[4:6]))

altitude(state) = hypot(1 + state[1], state[2], state[3]) - PLANET_RADIUS

"Two-body motion, by two steps of the classical Runge-Kutta method."
function coast(state, time)
    step = time / 2
    for _ in 1:2
        first = rates(state)
        second = rates(state + step / 2 * first)
        third = rates(state + step / 2 * second)
        fourth = rates(state + step * third)
        state += step / 6 * (first + 2second + 2third + fourth)
    end
    state
end

"Gravity, with the Coriolis and centrifugal terms of the turning frame."
function rates((x, y, z, vx, vy, vz))
    pull = hypot(1 + x, y, z)^-3
    [vx, vy, vz, 2vy + (1 + x) * (1 - pull), -2vx + y * (1 - pull), -z * pull]
end
