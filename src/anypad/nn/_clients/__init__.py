"""What reads the account of a model: conversion, tiling, batching and streaming."""
